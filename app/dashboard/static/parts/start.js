import { get, once, post, remove } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ask, field, toast } from "../lib/widgets.js";
import { scheduleFields, scheduleOf } from "./schedule.js";

/**
 * The dialog that starts a batch. `prepare` takes an abort signal, and resolves to the file of
 * requests: its `file_id`, and any `metadata` and `options` that the batch needs.
 */
export async function askToStart(known, subject, prepare) {
  // The contract may have changed the classes since the page was loaded.
  const viewer = (await get("dashboard/viewer").catch(() => null)) ?? known;
  const start = new Start(prepare);
  ask({
    title: "Start a batch",
    content: [
      subject,
      field(
        "Name",
        h("input", { name: "name", maxlength: 255, autocomplete: "off" }),
        "Optional, and unique in your tenant.",
      ),
      ...scheduleFields(viewer),
    ],
    confirm: "Start",
    async action(fields) {
      location.hash = `#/batches/${await start.send(fields)}`;
    },
    onDismiss: () => start.undo().catch((error) => toast("bad", error.message)),
  });
}

/** The calls that start one batch. However often they are sent, they make one, or none if undone. */
class Start {
  #dismissed = new AbortController();
  #key = once();
  #requests;
  #sending;
  /** The batch that was asked for, unless the service has refused it. */
  #asked;

  constructor(prepare) {
    this.prepare = prepare;
  }

  /** Resolves to the batch's id. */
  send(fields) {
    return (this.#sending = this.#send(fields));
  }

  async undo() {
    this.#dismissed.abort();
    await this.#sending?.catch(() => {});
    if (this.#asked) {
      // Its reply may have been lost, and asking again is the only way to learn its id.
      const { id } = await post("v1/batches", this.#asked, this.#key);
      await post(`v1/batches/${id}/cancel`);
    }
    if (this.#requests) await remove(`v1/files/${this.#requests.file_id}`);
  }

  async #send(fields) {
    const { signal } = this.#dismissed;
    // A name that is refused does not cost a second upload.
    this.#requests ??= await this.prepare(signal);
    signal.throwIfAborted();
    const { file_id, metadata, options } = this.#requests;
    const { deadline, completion_window, queue_class } = scheduleOf(fields);
    const earlier = this.#asked;
    this.#asked = {
      input_file_id: file_id,
      completion_window,
      metadata: { ...metadata, queue_class, ...(deadline && { deadline }) },
      slackwater: { name: fields.name.trim() || null, ...options },
    };
    const batch = await post("v1/batches", this.#asked, this.#key).catch((error) => {
      if (error.status >= 400 && error.status < 500) this.#asked = earlier;
      throw error;
    });
    signal.throwIfAborted();
    return batch.id;
  }
}
