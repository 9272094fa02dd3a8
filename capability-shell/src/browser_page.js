// Evaluated in the page, which can tamper with it: what it returns is as untrusted as the page.
// A `problem` may go away if the driver waits; a `fatal` one will not.
/* global document, getSelection, innerHeight, innerWidth, location, performance */
/* exported answer */
function answer(question, selector, textMax) {
  const clip = (text) => String(text).slice(0, textMax + 1).toWellFormed();

  function describe() {
    const status = performance.getEntriesByType("navigation")[0]?.responseStatus ?? 0;
    const body = status >= 400 && document.contentType === "text/plain" ? document.body.innerText : "";
    if (body.startsWith("sandbox egress proxy:")) return { problem: body.trim().slice(0, 400), fatal: true };
    if (document.readyState === "loading") return { problem: "the page did not finish loading" };
    return { url: clip(location.href), title: clip(document.title), status };
  }

  function aim(element) {
    if (element.disabled) return { problem: "the element is disabled" };
    element.scrollIntoView({ block: "center", inline: "center", behavior: "instant" });
    const box = [...element.getClientRects()].find((part) => part.width && part.height);
    const middle = (from, to, limit) => Math.floor((Math.max(from, 0) + Math.min(to, limit)) / 2);
    const [x, y] = [middle(box.left, box.right, innerWidth), middle(box.top, box.bottom, innerHeight)];
    const hit = document.elementFromPoint(x, y);
    const reached = element.contains(hit) || hit?.closest("label")?.control === element;
    return reached ? { x, y } : { problem: "another element covers it" };
  }

  function focus(element) {
    element.focus();
    if (document.activeElement !== element) return { problem: "the element does not take the keyboard" };
    getSelection().modify("move", "forward", "documentboundary");
    return {};
  }

  if (question === "describe") return describe();
  if (question === "measure") return { y: Math.ceil(document.documentElement.scrollHeight) };
  let element;
  try {
    element = selector === null ? (document.body ?? document.documentElement) : document.querySelector(selector);
  } catch {
    return { problem: "the selector is not valid CSS", fatal: true };
  }
  if (!element) return { problem: "no element matches the selector" };
  if (question === "text") {
    const isField = element.matches("input, textarea, select");
    return { text: clip(isField ? element.value : (element.innerText ?? element.textContent)) };
  }
  if (question === "exists") return {};
  const hasArea = [...element.getClientRects()].some((part) => part.width && part.height);
  const isVisible = hasArea && element.checkVisibility({ visibilityProperty: true });
  if (!isVisible) return { problem: "the element is not visible" };
  return question === "aim" ? aim(element) : focus(element);
}
