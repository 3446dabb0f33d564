// Reads an image file into a data URL that the server takes.

const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// A phone's photograph would otherwise fill the server's limit for a request by itself.
const MAX_BYTES = 2 << 20;
const MAX_SIDE = 2048;
const JPEG_QUALITY = 0.92;

// Throws if the browser cannot decode the file.
export async function imageUrl(file) {
  const bitmap = await createImageBitmap(file);
  try {
    const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
    const isFine = SERVER_TYPES.includes(file.type) && file.size <= MAX_BYTES && scale === 1;
    return isFine ? await dataUrl(file) : scaledUrl(bitmap, scale);
  } finally {
    bitmap.close();
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function scaledUrl(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
