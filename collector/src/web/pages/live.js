// Keeps a page current. It changes only what differs, so that focus, scroll, ticks and selections stay.
(() => {
  "use strict";
  const TIMEOUT_MS = 20000;
  const NEAR_THE_END_PX = 80;

  const content = document.getElementById("content");
  const notice = document.getElementById("stale");
  let updatedAt = new Date();
  let isPressed = false;
  let hasHeldBack = false;

  function isHeld(node) {
    const selection = document.getSelection();
    const isSelected = !selection.isCollapsed && selection.containsNode(node, true);
    hasHeldBack ||= isSelected;
    return isSelected;
  }

  function updateAttributes(shown, fresh) {
    for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || name === "selected" || name === "aria-live" || value === shown.getAttribute(name)) continue;
      if (value === null) shown.removeAttribute(name);
      else shown.setAttribute(name, value);
    }
  }

  function update(shown, fresh) {
    if (shown.nodeType !== Node.ELEMENT_NODE) {
      if (shown.data !== fresh.data && !isHeld(shown)) shown.data = fresh.data;
      return;
    }
    updateAttributes(shown, fresh);
    if (shown.hasAttribute("data-scripted")) return;
    // A child is the same if it has the same id, or else the same place among those of its kind.
    const kind = (node) => `${node.nodeName} ${node.id ?? ""}`;
    const spare = new Map();
    for (const node of shown.childNodes) spare.set(kind(node), spare.get(kind(node)) ?? []).get(kind(node)).push(node);
    const pairs = [...fresh.childNodes].map((node) => [spare.get(kind(node))?.shift(), node]);
    const gone = new Set([...spare.values()].flat());
    for (const node of gone) if (!isHeld(node)) node.remove();
    let next = shown.firstChild;
    for (const [known, node] of pairs) {
      while (gone.has(next)) next = next.nextSibling;
      if (known && known === next) next = next.nextSibling;
      else shown.insertBefore(known ?? node, next);
      if (known) update(known, node);
    }
  }

  const isAtTheEnd = () => window.scrollY + window.innerHeight >= document.documentElement.scrollHeight - NEAR_THE_END_PX;
  const goToTheEnd = () => window.scrollTo(0, document.documentElement.scrollHeight);

  function say(text) {
    notice.hidden = !text;
    if (text && text !== notice.textContent) notice.textContent = text;
  }

  async function refresh() {
    // Output is followed only while the reader is at its end. Otherwise it stays at the same first line.
    const lines = document.getElementById("lines")?.dataset;
    const follows = () => Boolean(lines?.end) && isAtTheEnd() && document.getSelection().isCollapsed;
    const wasFollowing = follows();
    const address = lines ? lines[wasFollowing ? "end" : "here"] : location.href;
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
    if (!response) throw new Error("the server does not answer");
    if (response.status === 401) throw new Error("you are logged out; reload the page to log in");
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("content");
    if (!response.ok || !fresh) throw new Error(fresh?.textContent || `the server answers ${response.status}`);
    // What moves between a press and its release takes the click with it.
    if (isPressed || wasFollowing !== follows()) return;
    const focused = document.activeElement;
    hasHeldBack = false;
    update(content, fresh);
    if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
    if (wasFollowing || (!lines && document.getElementById("lines"))) goToTheEnd();
    document.dispatchEvent(new Event("refreshed"));
    updatedAt = new Date();
    say(hasHeldBack ? "The text that you have selected is out of date" : content.dataset.staleness);
  }

  async function keepCurrent() {
    while (content.dataset.refreshS) {
      await new Promise((resolve) => {
        const stop = new AbortController();
        const wake = () => resolve(stop.abort());
        setTimeout(wake, 1000 * content.dataset.refreshS);
        document.addEventListener("visibilitychange", wake, { signal: stop.signal });
      });
      if (!document.hidden) await refresh().catch((error) => say(`Out of date since ${updatedAt.toLocaleTimeString()}: ${error.message}`));
    }
  }

  for (const type of ["pointerdown", "pointerup", "pointercancel", "pointermove"]) {
    document.addEventListener(type, (event) => (isPressed = event.buttons > 0), true);
  }
  // After Back, a browser brings back what was typed, beside rows that were chosen by something else.
  window.addEventListener("pageshow", (event) => event.persisted && document.querySelectorAll("form.filters").forEach((form) => form.reset()));
  if (document.querySelector("[data-starts-at-end]")) goToTheEnd();
  keepCurrent();
})();
