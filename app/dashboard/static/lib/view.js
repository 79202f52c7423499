import { ApiError } from "./api.js";
import { h, patch } from "./dom.js";
import { empty, prose, toast } from "./widgets.js";

const RETRY_MS = 2000;
const outage = document.getElementById("outage");
const MOST_REMEMBERED = 50;

/** A small map that outlives a reload, and goes when the tab closes. */
export function remembered(name) {
  const entries = () => JSON.parse(sessionStorage.getItem(`slackwater.${name}`)) ?? [];
  return {
    get: (key) => new Map(entries()).get(key),
    set(key, value) {
      const kept = entries().filter(([other]) => other !== key).slice(-MOST_REMEMBERED);
      sessionStorage.setItem(`slackwater.${name}`, JSON.stringify([...kept, [key, value]]));
    },
  };
}

const [places, addresses] = [remembered("places"), remembered("addresses")];
history.scrollRestoration = "manual";

/** The address at which a page was last left, with its filters. */
export const lastAddress = (path) => addresses.get(path) ?? `#${path}`;

/** One visit to a page. It ends when the path changes, and outlives a change of the query. */
export class View {
  #ended = new AbortController();
  #wake = () => {};
  #stale = false;
  #drawn = false;
  #acting = false;

  constructor(root, viewer, path, query) {
    Object.assign(this, { root, viewer, path, query, signal: this.#ended.signal });
    window.addEventListener("pagehide", () => this.#notePlace(), { signal: this.signal });
  }

  get #address() {
    return this.with({ after: this.query.after });
  }

  #notePlace() {
    addresses.set(this.path, this.#address);
    if (this.#drawn) places.set(this.#address, scrollY);
  }

  /** Go to another query. Another page of a list has a place of its own. */
  moveTo(query) {
    this.#notePlace();
    this.#drawn &&= query.after === this.query.after;
    this.query = query;
    this.refresh();
  }

  /** The attributes of a link to the top of another page of this list. */
  pageLink(after) {
    const href = this.with({ after });
    return { href, onclick: () => places.set(href, 0) };
  }

  end() {
    this.#notePlace();
    this.#ended.abort();
    patch(outage);
    this.#wake();
  }

  set title(text) {
    document.title = `${text} · Slackwater`;
  }

  /** This page's address, with some of its query changed. A cursor holds for one query only. */
  with(changes) {
    const merged = { ...this.query, after: null, ...changes };
    const search = new URLSearchParams(Object.entries(merged).filter(([, value]) => value));
    return `#${this.path}${search.size ? `?${search}` : ""}`;
  }

  refresh() {
    this.#stale = true;
    this.#wake();
  }

  /** Load and draw, again and again. `draw` returns the milliseconds until the next time. */
  async keepFresh(load, draw) {
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.signal });
    while (!this.signal.aborted) {
      let wait = RETRY_MS;
      this.#stale = false;
      try {
        const data = await load();
        if (this.signal.aborted) return;
        // What was loaded before a change would undo it on the screen for a moment.
        if (this.#stale) continue;
        wait = draw(data);
        patch(outage);
        if (!this.#drawn) scrollTo(0, places.get(this.#address) ?? 0);
        this.#drawn = true;
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        if (this.signal.aborted || this.#giveUp(error)) return;
        patch(outage, `${error.message} What you see may be out of date. Trying again…`);
      }
      if (!this.#stale) await this.#sleep(document.hidden ? Infinity : wait);
    }
  }

  /** A click handler that runs `action`, says how it went and redraws. One runs at a time. */
  act(action) {
    return async () => {
      if (this.#acting) return;
      this.#acting = true;
      try {
        const said = await action();
        if (said) toast("good", said);
      } catch (error) {
        toast("bad", error.message);
      }
      this.#acting = false;
      this.refresh();
    };
  }

  #sleep(milliseconds) {
    return new Promise((resolve) => {
      this.#wake = resolve;
      if (Number.isFinite(milliseconds)) setTimeout(resolve, milliseconds);
    });
  }

  #giveUp(error) {
    if (error.status < 400 || error.status >= 500 || error.status === 429) return false;
    if (error.status === 401) window.dispatchEvent(new Event("keychange"));
    else this.refuse(error.status === 404 ? "Not found" : "That cannot be shown", error.message);
    return true;
  }

  refuse(title, message) {
    this.title = title;
    this.refused = true;
    const home = h("a.button", { href: "#/" }, "Go to the start");
    this.root.replaceChildren(h("div.card", empty(title, h("p", prose(message)), home)));
  }
}
