// The API reference: Swagger UI, on the service's own OpenAPI document.
import { get, getKey } from "../lib/api.js";
import { h } from "../lib/dom.js";

let loading;

/** Swagger UI is large, so only this page fetches it. */
function swagger() {
  return (loading ??= new Promise((resolve, reject) => {
    document.head.append(
      h("link", { rel: "stylesheet", href: "dashboard/static/swagger-ui.css" }),
      h("script", { src: "dashboard/static/swagger-ui-bundle.js", onload: resolve, onerror: reject }),
    );
  }));
}

/** "Try it out" fills in every field, and would otherwise take the shortest expiry allowed. */
function suggestExpiry({ paths, components }, seconds) {
  const upload = paths["/v1/files"].post.requestBody.content["multipart/form-data"].schema;
  const { ExpiresAfter: others } = components.schemas;
  for (const field of [upload.properties["expires_after[seconds]"], others.properties.seconds]) {
    field.default = Math.min(seconds, field.maximum);
  }
}

export function reference(view) {
  const domNode = h("div.card.reference");
  view.keepFresh(
    () => Promise.all([get("openapi.json"), swagger()]),
    ([api]) => {
      // Drawing again would lose what the reader has opened and typed.
      if (domNode.isConnected) return Infinity;
      view.root.replaceChildren(domNode);
      // "Try it out" must keep a proxy's prefix.
      const url = new URL(".", location.href).href.replace(/\/$/, "");
      api.info.description = api.info.description.replace(/^URL=.*/m, () => `URL=${url}`);
      if (view.viewer) suggestExpiry(api, view.viewer.retention_seconds);
      const ui = SwaggerUIBundle({
        domNode,
        spec: { ...api, servers: [{ url }] },
        defaultModelsExpandDepth: -1,
        onComplete: () => getKey() && ui.preauthorizeApiKey("HTTPBearer", getKey()),
      });
      return Infinity;
    },
  );
}
