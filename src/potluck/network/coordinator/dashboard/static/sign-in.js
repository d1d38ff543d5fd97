// Move a link's secret from the address bar into the form.

function takeSecret() {
  if (location.hash.length < 20) return; // a place on this page, and no secret
  document.getElementById("link").value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  document.getElementById("without-link").hidden = true;
  document.getElementById("with-link").hidden = false;
  document.querySelector("[role=alert]")?.remove();
  document.querySelector("form button").focus();
}

addEventListener("hashchange", takeSecret);
takeSecret();
