// The dialog for a chat's system prompt and sampling. Each field but `system` is named as in a request.

import { page } from "./dom.js";
import { preference } from "./storage.js";

const latest = preference("localStorage", "settings");
const fields = [...page.settingsForm.elements].filter((field) => field.name);

export function settingsForNewChat() {
  return latest.get() ?? {};
}

// Marks the button, as settings are otherwise out of sight.
export function showWhetherSet(settings) {
  page.openSettings.classList.toggle("marked", Object.keys(settings).length > 0);
}

export function editSettings(settings, onSave) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  page.settingsForm.onsubmit = () => {
    const filled = fields.filter((field) => field.value.trim());
    const edited = Object.fromEntries(filled.map((field) => [field.name, valueOf(field)]));
    latest.set(edited);
    onSave(edited);
  };
  page.settings.showModal();
}

function valueOf(field) {
  if (field.type === "number") return field.valueAsNumber;
  return field.name === "system" ? field.value : field.value === "true";
}
