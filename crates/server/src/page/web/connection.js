// The model picker, and what stands in its way: the API key, or a server that does not answer.

import { apiKey, chatModels, setApiKey } from "./api.js";
import { page } from "./dom.js";
import { preference } from "./storage.js";

const lastModel = preference("localStorage", "model");
let models = [];

export function chosenModel() {
  return models.find(({ name }) => name === page.model.value);
}

// Picks the first of these that is served: `name`, the user's last choice, and any model.
export function chooseModel(name) {
  const served = models.map((model) => model.name);
  page.model.value = [name, lastModel.get(), ...served].find((candidate) => served.includes(candidate)) ?? "";
}

export async function connect() {
  let problem = "";
  try {
    models = await chatModels();
    const chosen = page.model.value;
    page.model.replaceChildren(...models.map(({ name }) => new Option(name, name)));
    chooseModel(chosen);
    page.keyForm.hidden = true;
    if (!models.length) problem = "None of this server's models can chat. Serve one that has a chat template.";
    document.dispatchEvent(new Event("reachable"));
  } catch (error) {
    if (error.status === 401) askForKey(Boolean(apiKey()));
    else problem = error.message;
  }
  page.offlineText.textContent = problem;
  page.offline.hidden = !problem;
}

function askForKey(wasWrong) {
  page.keyForm.hidden = false;
  page.keyProblem.textContent = wasWrong ? "That key is wrong. It is the one given to --api-key." : "";
  page.key.ariaInvalid = wasWrong;
  page.key.focus();
  page.key.select();
}

page.keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = page.key.value.trim();
  page.keyProblem.textContent = "";
  // No other characters can be sent in a header.
  if (!/^[ -~]+$/.test(key)) return askForKey(true);
  setApiKey(key, page.rememberKey.checked);
  await connect();
  if (page.keyForm.hidden) {
    page.key.value = "";
    page.text.focus();
  }
});
page.reconnect.addEventListener("click", connect);
page.model.addEventListener("change", () => lastModel.set(page.model.value));
