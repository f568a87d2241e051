// The dialog that shows the test which the address names.

function showDialog() {
  const dialog = byId("dialog");
  if (!address.test) return dialog.close();
  const test = tests.find((each) => each.name === address.test);
  const body = byId("dialog-body");
  byId("tip").hidden = true;
  byId("copy").textContent = "Copy link";
  byId("dialog-title").textContent = address.test;
  body.replaceChildren(test ? testView(test) : element("p", "This run has no test of that name."));
  if (!dialog.open) dialog.showModal();
  body.focus();
  body.scrollTop = 0;
  scrollToErrors(body);
}

function addDialog() {
  const [dialog, copy] = [byId("dialog"), byId("copy")];
  const close = () => go({ test: "" });
  byId("close").onclick = dialog.oncancel = close;
  dialog.onclose = () => !dialog.open && address.test && close();
  // The dialog's children fill it, so only a press on the backdrop has it as its target.
  dialog.onmousedown = (event) => {
    if (event.target !== dialog) return;
    event.preventDefault();
    close();
  };
  copy.hidden = !navigator.clipboard;
  copy.onclick = () =>
    navigator.clipboard.writeText(location.href).then(
      () => (copy.textContent = "Copied"),
      () => (copy.textContent = "Copy the address"),
    );
}
