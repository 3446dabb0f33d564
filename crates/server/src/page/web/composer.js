// The message box, and its images: attached, pasted or dropped.

import { chosenModel } from "./connection.js";
import { behaveAsMessageBox, element, fitHeight, iconButton, notify, page } from "./dom.js";
import { imageUrl } from "./images.js";
import { preference } from "./storage.js";

const draft = preference("sessionStorage", "draft");
let images = [];
let reading = Promise.resolve();

// `send` gets the text and the images, and returns whether it took them.
export function onSubmit(send) {
  page.composer.addEventListener("submit", async (event) => {
    event.preventDefault();
    await reading;
    if (!page.text.value.trim() && !images.length) return;
    if (images.length && isBlind()) return;
    if (!send(page.text.value, images)) return;
    setText("");
    setImages([]);
  });
}

function setText(text) {
  page.text.value = text;
  draft.set(text);
  fitHeight(page.text);
}

function setImages(urls) {
  images = urls;
  const items = urls.map((src, index) => {
    const remove = iconButton("close", "Remove image", () => {
      setImages(images.toSpliced(index, 1));
      notify("");
      page.text.focus();
    });
    return element("li", {}, element("img", { src, alt: `Image ${index + 1}` }), remove);
  });
  page.attachments.replaceChildren(...items);
}

// Also tells the user.
function isBlind() {
  const model = chosenModel();
  if (!model || model.sees) return false;
  notify(`${model.name} cannot see images. Remove them, or choose a model that can.`);
  return true;
}

function attach(files) {
  reading = reading.then(async () => {
    const unreadable = [];
    for (const file of files) {
      const url = await imageUrl(file).catch(() => null);
      if (url) setImages([...images, url]);
      else unreadable.push(file.name);
    }
    notify("");
    if (unreadable.length) notify(`Cannot read ${unreadable.join(", ")} as an image. Attach a PNG, JPEG, WebP or GIF.`);
    else isBlind();
  });
}

behaveAsMessageBox(page.text);
setText(page.text.value || (draft.get() ?? ""));
page.text.addEventListener("input", () => draft.set(page.text.value));
page.model.addEventListener("change", () => notify(""));
page.attach.addEventListener("click", () => page.files.click());
page.files.addEventListener("change", () => {
  attach([...page.files.files]);
  page.files.value = "";
});
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || document.querySelector("dialog[open]")) return;
  // Office programs put a picture of the text beside it.
  if (types.includes("text/plain") && types.includes("text/html") && event.clipboardData.getData("text/plain")) return;
  event.preventDefault();
  attach([...files]);
});
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
