// Runs the `main` of a wasm32-unknown-unknown program: node run_wasm.mjs PROGRAM.wasm
// A panic, and so a failed test, is a trap, which ends this script with an error.
import { readFileSync } from "node:fs";

let input;
const memory = () => new Uint8Array(instance.exports.memory.buffer);
const host = {
  input_length: () => (input = readFileSync(0)).length,
  read_input: (destination) => memory().set(input, destination),
  write_output: (source, length) => void process.stdout.write(memory().slice(source, source + length)),
};
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { host });
process.exitCode = instance.exports.main(0, 0);
