// Removes links to missing sibling files, because a page may be shared without them.
// A file: page cannot use fetch, but it can preload. A preload executes nothing, and fails if the file is missing.
for (const link of document.querySelectorAll("a[data-sibling-file]")) {
  const probe = Object.assign(document.createElement("link"), { rel: "preload", as: "script", href: link.href });
  probe.addEventListener("error", () => link.remove());
  probe.addEventListener("load", () => probe.remove());
  document.head.append(probe);
}
