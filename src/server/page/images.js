// The images of the message that is being written: pasted, dropped or chosen. Each is kept as a data URL.
import { byId, element, setTextOrHide } from "./dom.js";

const MAX_FILE_MIB = 45; // as base64, nearly all that a request may hold

let attached = [];
let modelSees = false;
let onChange;

export function thumbnail(url) {
  return Object.assign(element("img"), { src: url, alt: "An image" });
}

function show() {
  const buttons = attached.map((url, index) => {
    const button = element("button", "", [thumbnail(url)]);
    const onclick = () => {
      attached.splice(index, 1);
      show();
    };
    return Object.assign(button, { type: "button", title: "Remove this image", onclick });
  });
  byId("attached").replaceChildren(...buttons);
  onChange();
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

// Whether a file is an image is for the server to say, since it goes by the bytes.
async function attach(files) {
  setTextOrHide(byId("not-attached"), "");
  try {
    if (!modelSees) throw new Error("This model reads no images. Serve it with its vision file (--mmproj).");
    for (const file of files) {
      if (file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_FILE_MIB} MiB.`);
      const url = await readDataUrl(file);
      attached.push(url);
      show();
    }
  } catch (error) {
    setTextOrHide(byId("not-attached"), error.message);
  }
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

export const hasImages = () => attached.length > 0;

export function takeImages() {
  const taken = attached.splice(0);
  setTextOrHide(byId("not-attached"), "");
  show();
  return taken;
}

export function setVision(sees) {
  modelSees = sees;
  byId("attach").hidden = !sees;
}

export function startImages(changed) {
  onChange = changed;
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = (event) => {
    takeFiles(event, event.target);
    event.target.value = "";
  };
  addEventListener("paste", (event) => {
    // Office programs copy a picture of the text beside the text.
    if (!event.clipboardData.types.includes("text/rtf")) takeFiles(event, event.clipboardData);
  });
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
}
