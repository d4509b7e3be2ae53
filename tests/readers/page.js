// Uses an HTML page in Chromium, and prints what each step saw as a JSON array.
// It fails if the page logs anything, opens a dialog or makes a request.
//
// Usage: page.js FILE STEPS, where STEPS is a JSON array of [action, argument...]
const { execFileSync } = require("node:child_process");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

/** Returns the point at this share of an element's width. */
async function point(page, selector, share) {
  const element = page.locator(selector).first();
  await element.scrollIntoViewIfNeeded();
  const box = await element.boundingBox();
  return [box.x + share * box.width, box.y + box.height / 2];
}

const ACTIONS = {
  click: (page, selector) => page.locator(selector).first().click(),
  clickAt: async (page, selector, share) => page.mouse.click(...(await point(page, selector, share))),
  async drag(page, selector, from, to) {
    await page.mouse.move(...(await point(page, selector, from)));
    await page.mouse.down();
    await page.mouse.move(...(await point(page, selector, to)), { steps: 4 });
    await page.mouse.up();
  },
  focus: (page, selector) => page.locator(selector).first().focus(),
  press: (page, key) => page.keyboard.press(key),
  type: (page, text) => page.keyboard.type(text),
  resize: (page, width) => page.setViewportSize({ width, height: 900 }),
  theme: (page, colorScheme) => page.emulateMedia({ colorScheme }),
  screenshot: async (page, path) => void (await page.screenshot({ path, fullPage: true })),
  texts: (page, selector) => page.locator(selector).allTextContents(),
  rows: (page, selector) => page.locator(`${selector} tbody tr`).evaluateAll((rows) => rows.map((row) => [...row.cells].map((it) => it.textContent))),
  labels: (page, selector) => page.locator(selector).evaluateAll((all) => all.map((it) => it.ariaLabel)),
  evaluate: (page, expression) => page.evaluate(expression),
};

async function main() {
  const [url, steps] = [pathToFileURL(process.argv[2]).href, JSON.parse(process.argv[3])];
  const browser = await chromium.launch({ executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim() });
  try {
    const [page, problems, seen] = [await browser.newPage({ viewport: { width: 1280, height: 900 } }), [], []];
    page.on("console", (it) => problems.push(`console: ${it.text()}`));
    page.on("pageerror", (it) => problems.push(`error: ${it.stack}`));
    page.on("dialog", (it) => problems.push(`dialog: ${it.message()}`) && it.dismiss());
    page.on("request", (it) => it.url() === url || problems.push(`request: ${it.url()}`));
    await page.goto(url);
    for (const [action, ...values] of steps) seen.push(await ACTIONS[action](page, ...values));
    if (problems.length) throw new Error(problems.join("\n"));
    console.log(JSON.stringify(seen.filter((it) => it !== undefined)));
  } finally {
    await browser.close();
  }
}

main();
