import { once, post, remove, upload } from "../lib/api.js";

/** The calls that start one batch. However often they are sent, they make one, or none if undone. */
export class Start {
  #dismissed = new AbortController();
  #keys = { upload: once(), batch: once() };
  #stored;
  #conversions = new Map();
  #sending;
  /** The batch that was asked for, unless the service has refused it. */
  #asked;

  constructor(file, isTable, onProgress) {
    Object.assign(this, { file, isTable, onProgress });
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
      const { id } = await post("v1/batches", this.#asked, this.#keys.batch);
      await post(`v1/batches/${id}/cancel`);
    }
    const made = [...this.#conversions.values()].map((one) => one.file_id);
    for (const id of [this.#stored?.id, ...made]) if (id) await remove(`v1/files/${id}`);
  }

  async #send({ name, queue_class, window, ...table }) {
    const { signal } = this.#dismissed;
    // A name that is refused does not cost a second upload.
    this.#stored ??= await upload(this.file, this.#keys.upload, this.onProgress, signal);
    const requests = this.isTable ? await this.#convert(table) : { file_id: this.#stored.id };
    signal.throwIfAborted();
    const earlier = this.#asked;
    this.#asked = {
      input_file_id: requests.file_id,
      completion_window: window.trim(),
      metadata: { ...requests.metadata, queue_class },
      slackwater: { name: name.trim() || null },
    };
    const batch = await post("v1/batches", this.#asked, this.#keys.batch).catch((error) => {
      if (error.status >= 400 && error.status < 500) this.#asked = earlier;
      throw error;
    });
    signal.throwIfAborted();
    return batch.id;
  }

  async #convert({ prompt, model, max_tokens: limit }) {
    const form = { prompt, model: model.trim() || null, max_tokens: Number(limit) || null };
    const key = JSON.stringify(form);
    if (!this.#conversions.has(key)) {
      const requests = await post("dashboard/table", { ...form, file_id: this.#stored.id });
      this.#conversions.set(key, requests);
    }
    return this.#conversions.get(key);
  }
}
