// Under --watch, loads the page again when there is a later edition, at a moment when the reader won't mind.

const POLL_MS = 1000;
const IDLE_MS = 1500;

/** What the edition before this one left for it. */
const arrivedWith = history.state ?? {};

/** The width of the image that the watcher keeps beside the page, or 0 if there is none. */
function latestEdition() {
  const src = `./${encodeURIComponent(page.beacon.name)}?${Date.now()}`;
  return new Promise((resolve) =>
    h("img", { onload: ({ target }) => resolve(target.naturalWidth), onerror: () => resolve(0), src }),
  );
}

/** `pin` says what must be in the address, and beside it, for the reader to find the same things afterwards. */
function liveStatus(pin) {
  const [box, status] = [h("input", { type: "checkbox", checked: true }), h("span.hint", { role: "status" })];
  const written = `as of ${new Date(document.lastModified).toLocaleTimeString()}`;
  let touched = -Infinity;
  for (const event of ["pointerdown", "pointermove", "keydown", "input", "wheel", "touchmove"])
    addEventListener(event, () => (touched = performance.now()), { capture: true, passive: true });
  const isBusy = () =>
    document.hidden ||
    performance.now() - touched < IDLE_MS ||
    getSelection().type === "Range" ||
    (CSS.supports("selector(:open)") && document.querySelector("select:open"));

  async function poll() {
    const latest = await latestEdition();
    // A copy of the page, away from its watcher, would otherwise load for ever.
    const attempt = `${page.beacon.edition} ${latest}`;
    const isBehind = latest !== page.beacon.edition && arrivedWith.attempt !== attempt;
    put(status, written, isBehind ? ", and there is more" : !latest && ", and not being watched");
    if (!isBehind || !box.checked || isBusy()) return setTimeout(poll, POLL_MS);
    const { changes, held } = pin();
    history.replaceState({ attempt, held }, "", changed(changes, address.section));
    rememberPlace();
    location.reload();
  }
  put(status, written);
  // A page that is slow to draw is left in peace for longer.
  setTimeout(() => setTimeout(poll, Math.max(POLL_MS, 3 * performance.now())));
  return h("span.live", h("label", box, "Follow"), status);
}
