// Mark the words of a search on the page that it led to. Sphinx would, but it takes every page of
// this theme for the search page. `_highlightText` is its own, from sphinx_highlight.js.
addEventListener("load", () => {
  const terms = new URLSearchParams(location.search).get("highlight")?.match(/\S+/g) ?? [];
  const article = document.querySelector(".bd-article");
  for (const term of terms) _highlightText(article, term.toLowerCase(), "highlighted");
  // In a long section, the first mention may be below the screen.
  const mark = document.querySelector(":target .highlighted");
  const top = (element) => element.getBoundingClientRect().top;
  if (mark && top(mark) - top(mark.closest(":target")) > 0.7 * innerHeight)
    mark.scrollIntoView({ block: "center", behavior: "instant" });
});
