// The rules for the HTML page's script, and for the scripts that the tests run.
const globals = require("globals");

module.exports = [
  require("@eslint/js").configs.recommended,
  { rules: { eqeqeq: "error", "no-shadow": "error", "prefer-const": "error" } },
  { files: ["report/**"], languageOptions: { globals: globals.browser } },
  { files: ["tests/**"], languageOptions: { sourceType: "commonjs", globals: { ...globals.node, ...globals.browser } } },
];
