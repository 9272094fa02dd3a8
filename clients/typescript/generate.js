// Makes a result's type and its validator from the protocol's schema. Compiled here, they need no dependency.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";

import Ajv from "ajv/dist/2020.js";
import standaloneCode from "ajv/dist/standalone/index.js";
import { compile } from "json-schema-to-typescript";

const { $defs } = JSON.parse(readFileSync("../../policy/protocol.schema.json", "utf8"));
const schema = { $defs, ...$defs.OperationResult };
const ajv = new Ajv({ code: { source: true, esm: true }, allErrors: true, validateFormats: false });

mkdirSync("src/generated", { recursive: true });
writeFileSync("src/generated/validate.ts", `// @ts-nocheck\n${standaloneCode(ajv, ajv.compile(schema))}`);
writeFileSync("src/generated/envelope.ts", await compile(schema, "Envelope", { additionalProperties: false }));
