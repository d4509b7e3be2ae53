// Runs the WebAssembly trace processor of Perfetto's UI, which is in the current directory and
// expects to be a web worker. Requests come on standard input, and replies go to standard output.
const fs = require("fs");

const worker = { location: { href: "http://localhost/" } };
class Request {
  open(_method, name) {
    this.response = fs.readFileSync(name);
  }
  send() {}
}
const bundle = fs.readFileSync("engine_bundle.js", "utf8");
const quiet = { ...console, log: console.error };
new Function("self", "WorkerGlobalScope", "XMLHttpRequest", "console", "process", bundle)(worker, {}, Request, quiet);

// It is ready when it has nothing left to do.
process.once("beforeExit", () => {
  const port = { postMessage: (bytes) => process.stdout.write(bytes) };
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
