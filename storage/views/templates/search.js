(() => {
  const [search, run, outcome, colour, count, rollouts] = ["search", "run", "outcome", "colour", "count", "rollouts"].map(id => document.getElementById(id));
  const cards = [...document.querySelectorAll(".rb-talk")];

  // Each word must stand whole in a card. "step 1", and words in quotes, must also stand together.
  function patterns(typed) {
    const edge = "[\\p{Script=Latin}\\p{Script=Cyrillic}\\p{Script=Greek}\\p{N}]", isEdge = new RegExp(edge, "u");
    return [...typed.matchAll(/"([^"]*[^"\s][^"]*)"|\bstep\s+\d+\b|\S+/gi)].map(([whole, quoted]) => {
      const term = (quoted ?? whole).trim(), spelt = term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+");
      const [before, after] = [term[0], term.at(-1)].map(character => isEdge.test(character));
      return new RegExp((before ? `(?<!${edge})` : "") + spelt + (after ? `(?!${edge})` : ""), "giu");
    });
  }

  // The text that a card shows, and where each of its nodes begins in that. A word may be several tokens.
  function visible(card) {
    const nodes = [];
    let text = "";
    for (const part of card.querySelectorAll("header > *, .rb-turn p, footer")) {
      for (const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT); walker.nextNode(); ) {
        const note = walker.currentNode.parentElement.closest("[class^=rb-if-]");
        if (note && note.className !== `rb-if-${colour.value}`) continue;
        nodes.push([walker.currentNode, text.length]);
        text += walker.currentNode.data;
      }
      text += "\0";
    }
    return [text, nodes];
  }

  function highlight(nodes, length, matches) {
    const found = new Uint8Array(length);
    for (const match of matches) found.fill(1, match.index, match.index + match[0].length);
    for (const [node, start] of nodes) {
      const own = found.subarray(start, start + node.length);
      for (let end; (end = own.lastIndexOf(1, node.length - 1) + 1) && node.length; ) {
        const first = own.lastIndexOf(0, end - 1) + 1, mark = document.createElement("mark");
        node.splitText(end);
        const marked = node.splitText(first);
        marked.replaceWith(mark);
        mark.append(marked);
      }
    }
  }

  function update() {
    const wanted = patterns(search.value);
    for (const mark of rollouts.querySelectorAll("mark")) mark.replaceWith(...mark.childNodes);
    rollouts.normalize();
    for (const card of cards) {
      const [text, nodes] = visible(card), matches = wanted.map(pattern => [...text.matchAll(pattern)]);
      card.hidden = !(matches.every(own => own.length) && card.matches(outcome.value) && ["", card.dataset.run].includes(run.value));
      if (!card.hidden) highlight(nodes, text.length, matches.flat());
    }
    count.textContent = `${cards.filter(card => !card.hidden).length} of ${cards.length}`;
    rollouts.className = `rb-by-${colour.value}`;
  }
  rollouts.addEventListener("input", update);
  update();
})();
