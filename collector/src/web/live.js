// Keeps a page current while it shows something that still runs.
const INTERVAL_MS = 3000;

async function refresh() {
  const shown = document.querySelector("#content");
  if (!shown?.hasAttribute("data-live")) return;
  const isBusy = document.hidden || !document.getSelection().isCollapsed;
  try {
    if (!isBusy) {
      const response = await fetch(location.href);
      if (response.status === 401) return location.reload();
      if (!response.ok) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("#content");
      for (const part of shown.querySelectorAll("details[id]")) {
        fresh.querySelector(`#${part.id}`)?.toggleAttribute("open", part.open);
      }
      shown.replaceWith(fresh);
    }
    document.querySelector("#stale").hidden = true;
  } catch {
    document.querySelector("#stale").hidden = false;
  }
  setTimeout(refresh, INTERVAL_MS);
}

setTimeout(refresh, INTERVAL_MS);
