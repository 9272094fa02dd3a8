import js from "@eslint/js";
import tseslint from "typescript-eslint";

const globals = ["AbortController", "Buffer", "URL", "process"];
const ignores = ["dist", "src/generated"];

export default tseslint.config({ ignores }, js.configs.recommended, tseslint.configs.recommended, {
  languageOptions: { globals: Object.fromEntries(globals.map((name) => [name, "readonly"])) },
  rules: { eqeqeq: ["error", "smart"], "max-len": ["error", 120] },
});
