// The page's fields: read with a check, and kept across reloads.
import { $ } from "./dom.js";
import { setProblem } from "./problems.js";

const NUMBERS = {
  temperature: { form: /^(\d+[.,]?\d*|[.,]\d+)$/, least: 0, most: 100, rule: "Temperature must be a number from 0 to 100." },
  most: { form: /^\d+$/, least: 1, most: 2 ** 31 - 1, rule: "Most tokens must be a whole number from 1 up." },
};
const KEPT = ["system", "temperature", "most", "prediction", "model"];
const KEPT_IN_THIS_TAB = ["key", "message"];

// Storage may be full or turned off, and the page works without it.
function stored(id, value) {
  try {
    const storage = KEPT.includes(id) ? localStorage : sessionStorage;
    return value === undefined ? storage.getItem(`outrider.${id}`) : storage.setItem(`outrider.${id}`, value);
  } catch {
    return null;
  }
}

function readNumber(id) {
  const { form, least, most, rule } = NUMBERS[id];
  const text = $(id).value.trim();
  const value = Number(text.replace(",", "."));
  const isValid = form.test(text) && value >= least && value <= most;
  $(id).ariaInvalid = String(!isValid);
  setProblem(id, isValid ? "" : rule);
  return isValid ? value : null;
}

// The request's fields, or null if one of the page's cannot be read.
export function readSettings() {
  const temperature = readNumber("temperature");
  const most = readNumber("most");
  if (temperature === null || most === null) return null;
  const prediction = $("prediction").value ? { type: "content", content: $("prediction").value } : null;
  return { model: $("model").value || null, temperature, max_tokens: most, prediction };
}

export function restoreSettings() {
  for (const id of [...KEPT, ...KEPT_IN_THIS_TAB]) {
    $(id).value = stored(id) ?? $(id).value;
    $(id).addEventListener("input", () => {
      stored(id, $(id).value);
      setProblem("request");
      readSettings();
    });
  }
  $("key").hidden = !$("key").value;
  readSettings();
}

export function offerModels(models) {
  const ids = models.map((model) => model.id);
  if (ids.join() === [...$("model").options].map((option) => option.value).join()) return;
  $("model").replaceChildren(...ids.map((id) => new Option(id, id, false, id === stored("model"))));
  if (stored("most") === null) $("most").value = Math.min($("most").defaultValue, Math.ceil(models[0].max_model_len / 4));
}
