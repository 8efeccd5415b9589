// Rank the sections that website/search.py listed. `Stemmer` is Sphinx's, from language_data.js.
(() => {
  const MAX_HITS = 40;
  const stemmer = new Stemmer();
  const words = (text) => text.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];
  const stem = (word) => {
    // A stem such as "entri" is no part of its word, so keep the letters that the two share.
    let cut = stemmer.stemWord(word).replace(/(?<=\w{5}t)ion$/, ""); // "preemption" is "preempt"
    while (!word.startsWith(cut)) cut = cut.slice(0, -1);
    return cut.length < 4 || word.includes("_") ? word : cut;
  };
  const query = new URLSearchParams(location.search).get("q") ?? "";
  const terms = words(query).map(stem);
  const count = (text, term) => text.toLowerCase().split(term).length - 1;
  const hasAll = (text) => terms.every((term) => count(text, term));
  const plain = (text) => words(text.replaceAll("_", " ")).map(stem).join(" ");
  const entries = SECTIONS.filter((each) => "taughtIn" in each);
  const definition = entries.find((each) => plain(each.title) === plain(query));

  // First the section that teaches a term, then its definition, then headings, then mentions.
  const score = ({ title, text }) =>
    (hasAll(title) ? 100 : 0) + Math.min(99, ...terms.map((term) => count(text, term)));
  const ranked = SECTIONS.filter(({ title, text }) => terms.length && hasAll(`${title} ${text}`));
  ranked.sort((a, b) => score(b) - score(a));
  const lesson = ranked.find(({ page }) => page === definition?.taughtIn);
  const hits = [...new Set([lesson, definition, ...ranked])].filter(Boolean);

  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const anyTerm = new RegExp(`(${terms.join("|")})`, "i"); // terms hold no special characters
  for (const { page, pageTitle, anchor, title, text } of hits.slice(0, MAX_HITS)) {
    const item = add(document.getElementById("search-hits"), "li");
    const href = `${page}.html?${new URLSearchParams({ highlight: terms.join(" ") })}#${anchor}`;
    add(item, "a", { href, textContent: title === pageTitle ? title : `${pageTitle} › ${title}` });
    const start = text.lastIndexOf(" ", text.search(anyTerm) - 80) + 1;
    const end = text.indexOf(" ", start + 220);
    const rest = end < 0 ? text.slice(start) : `${text.slice(start, end)} …`;
    const excerpt = start ? `… ${rest}` : rest;
    const line = add(item, "p");
    excerpt.split(anyTerm).forEach((part, index) => {
      add(line, "span", { textContent: part, className: index % 2 ? "highlighted" : "" });
    });
  }

  const field = document.querySelector(".bd-search-container input");
  field.value = query;
  if (!query) return field.focus();
  const shown = hits.length > MAX_HITS ? ` The best ${MAX_HITS} are shown.` : "";
  const found = hits.length === 1 ? "1 section matches" : `${hits.length} sections match`;
  document.getElementById("search-count").textContent = `${found} “${query}”.${shown}`;
})();
