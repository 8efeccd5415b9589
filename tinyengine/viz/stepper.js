// The browser's half of stepper.py.
const PAUSE_MS = 600;
const KEYS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

function render({ model, el }) {
  let playing = false;
  let timer;
  const move = (by, wrap = false) => model.send({ by, wrap });
  const setPlaying = (on) => {
    clearTimeout(timer);
    playing = on;
    play.textContent = on ? "Pause" : "Play";
  };
  const step = (by) => {
    setPlaying(false);
    move(by);
  };
  const button = (text, label, onclick) => {
    const className = "jupyter-button jupyter-widgets";
    const made = Object.assign(document.createElement("button"), { className, onclick });
    Object.assign(made, { textContent: text, ariaLabel: label, title: label ?? "" });
    made.style.width = label ? "32px" : "60px";
    return el.appendChild(made);
  };

  el.style.whiteSpace = "nowrap";
  button("‹", "Previous", () => step(-1));
  const play = button("Play", null, () => {
    setPlaying(!playing);
    if (playing) move(1, true); // from the last frame, start again
  });
  button("›", "Next", () => step(1));

  // Ask for the next frame only when the last has been drawn, so a slow kernel is never flooded.
  model.on("msg:custom", ({ at_end }) => {
    setPlaying(playing && !at_end);
    if (playing) timer = setTimeout(move, PAUSE_MS, 1);
  });

  // A click on a slider's track leaves the focus on the cell, where an arrow key selects another
  // cell. So move the focus to the handle, and take the keys before JupyterLab sees them.
  const listening = new AbortController();
  const listen = (type, handle) => {
    const ifOurs = (event) => el.parentElement?.contains(event.target) && handle(event);
    window.addEventListener(type, ifOurs, { capture: true, signal: listening.signal });
  };
  listen("pointerup", ({ target }) => {
    const handle = target.closest(".slider-container")?.querySelector("[role=slider]");
    handle?.focus({ preventScroll: true });
  });
  listen("keydown", (event) => {
    if (!(event.key in KEYS) || event.target.isContentEditable) return;
    event.preventDefault();
    event.stopPropagation();
    step(KEYS[event.key]);
  });
  return () => {
    setPlaying(false);
    listening.abort();
  };
}

export default { render };
