const js = require("@eslint/js");

const BROWSER = "AbortController AbortSignal DOMParser Event Node document fetch location setTimeout window";
const globals = Object.fromEntries(BROWSER.split(" ").map((name) => [name, "readonly"]));

module.exports = [
  { ignores: ["target/"] },
  js.configs.recommended,
  { languageOptions: { globals, sourceType: "commonjs" } },
];
