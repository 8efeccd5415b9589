// Put plain controls above an explorer's still. Its frames were drawn by book/frames.py.
(() => {
  const PAUSE_MS = 900;
  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));

  // Each kind of control builds itself in `box`, calls `choose(position)` when the reader moves
  // it, and returns a function that shows a position and the last one that has a frame.
  function slider(box, { name, labels }, choose) {
    const label = add(box, "label", { textContent: name });
    const input = add(label, "input", { type: "range", min: 0, ariaLabel: name });
    const output = add(box, "output");
    output.style.minWidth = `${Math.max(...labels.map((text) => text.length))}ch`;
    const previous = add(box, "button", { textContent: "‹", ariaLabel: "Previous" });
    const play = add(box, "button", { textContent: "Play", className: "play" });
    const next = add(box, "button", { textContent: "›", ariaLabel: "Next" });

    let timer = null;
    const stop = () => {
      clearInterval(timer);
      timer = null;
      play.textContent = "Play";
    };
    const step = (by) => {
      stop();
      choose(Math.max(0, input.valueAsNumber + by));
    };
    const advance = () => {
      choose((input.valueAsNumber + 1) % (Number(input.max) + 1)); // from the end, start again
      if (input.value === input.max) stop();
    };
    input.oninput = () => step(0);
    input.onpointerup = () => input.focus({ preventScroll: true }); // Safari would not
    previous.onclick = () => step(-1);
    next.onclick = () => step(1);
    play.onclick = () => {
      if (timer) return stop();
      play.textContent = "Pause";
      timer = setInterval(advance, PAUSE_MS);
      advance();
    };
    box.onkeydown = (event) => {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!by || event.altKey || event.metaKey) return;
      event.preventDefault();
      step(by);
    };
    return (position, last) => {
      Object.assign(input, { max: last, value: position, ariaValueText: labels[position] });
      output.textContent = labels[position];
    };
  }

  function toggles(box, { name, labels }, choose) {
    Object.assign(box, { role: "group", ariaLabel: name });
    add(box, "span", { textContent: name });
    const buttons = labels.map((textContent, position) =>
      add(box, "button", { textContent, onclick: () => choose(position) }),
    );
    return (position) => buttons.forEach((button, i) => (button.ariaPressed = i === position));
  }

  function dropdown(box, { name, labels }, choose) {
    const select = add(add(box, "label", { textContent: name }), "select", { ariaLabel: name });
    labels.forEach((textContent) => add(select, "option", { textContent }));
    select.onchange = () => choose(select.selectedIndex);
    return (position) => (select.selectedIndex = position);
  }

  function checkbox(box, { name }, choose) {
    const input = add(add(box, "label", { textContent: name }), "input", { type: "checkbox" });
    input.onchange = () => choose(Number(input.checked));
    return (position) => (input.checked = position === 1);
  }

  for (const picture of document.querySelectorAll("[data-explorer]")) {
    const { controls, start: positions, frames, folder } = JSON.parse(picture.dataset.explorer);
    const image = picture.querySelector("img");
    const keys = Object.keys(frames).map((key) => key.split(",").map(Number));
    const explorer = Object.assign(document.createElement("div"), { className: "explorer" });
    picture.replaceWith(explorer);
    const bar = add(explorer, "div", { className: "controls" });
    explorer.append(picture);
    // The theme turns the page on an arrow key.
    bar.onkeydown = (event) => {
      if (event.key.startsWith("Arrow")) event.stopPropagation();
    };

    const shows = controls.map((control, index) => {
      const build = { slider, toggles, dropdown, checkbox }[control.kind];
      const box = add(bar, "div", { className: `control ${control.kind}` });
      return build(box, control, (position) => {
        positions[index] = position;
        update();
      });
    });
    const update = () => {
      // A slider may end earlier for some settings of the controls before it.
      let possible = keys;
      shows.forEach((show, index) => {
        const last = Math.max(...possible.map((key) => key[index]));
        positions[index] = Math.min(positions[index], last);
        possible = possible.filter((key) => key[index] === positions[index]);
        show(positions[index], last);
      });
      const { file, alt, width } = frames[positions.join(",")];
      Object.assign(image, { src: folder + file, alt });
      picture.style.setProperty("--width", `${width}px`);
    };
    update();
    const preload = () => {
      for (const { file } of Object.values(frames)) new Image().src = folder + file;
    };
    bar.addEventListener("pointerenter", preload, { once: true });
  }
})();
