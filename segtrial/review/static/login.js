// A browser that has had the app open before knows its token. It is tried once, since it may be out of date.
const token = localStorage.getItem("token");
if (token) {
  localStorage.removeItem("token");
  location.replace(`/${encodeURIComponent(token)}/`);
}
