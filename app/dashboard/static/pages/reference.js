// The API reference: Swagger UI, on the service's own OpenAPI document.
import { get } from "../lib/api.js";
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

export function reference(view) {
  const domNode = h("div.card.reference");
  view.keepFresh(
    () => Promise.all([get("openapi.json"), swagger()]),
    ([api]) => {
      // Drawing again would lose what the reader has opened and typed.
      if (domNode.isConnected) return Infinity;
      view.root.replaceChildren(domNode);
      // "Try it out" must keep a proxy's prefix.
      const servers = [{ url: new URL(".", location.href).href.replace(/\/$/, "") }];
      SwaggerUIBundle({ domNode, spec: { ...api, servers }, defaultModelsExpandDepth: -1 });
      return Infinity;
    },
  );
}
