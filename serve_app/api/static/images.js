// Reads the images that are attached to a message, within the server's limits for one request.
const MOST_IMAGES = 64;
const MOST_MEBIBYTES = 48;

// Returns a data URL. `others` are those that the chat already has.
export async function readImage(file, others) {
  const bytes = others.reduce((total, url) => total + (url.length * 3) / 4, file.size);
  if (others.length >= MOST_IMAGES || bytes > MOST_MEBIBYTES * 2 ** 20) {
    throw new Error(`${file.name} is too much: a chat may have ${MOST_IMAGES} images, of ${MOST_MEBIBYTES} MiB in all.`);
  }
  try {
    (await createImageBitmap(file)).close();
  } catch {
    throw new Error(`${file.name} is not an image that can be read. Use PNG, JPEG, WebP or GIF.`);
  }
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  return reader.result;
}
