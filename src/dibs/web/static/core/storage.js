// What outlasts a visit. Unlike a cookie, it is kept from pages on the host's other ports.

// A browser that is told to keep no data refuses even to be asked for it.
function attempt(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export const recall = (name) => attempt((storage) => storage.getItem(name));
export const keep = (name, value) => attempt((storage) => storage.setItem(name, value));
export const forget = (name) => attempt((storage) => storage.removeItem(name));
