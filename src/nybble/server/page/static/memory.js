// Small values that outlast a reload. A browser may forbid storage or have none left, and the page still works then.

export const storageName = (name) => `nybble ${document.baseURI} ${name}`; // Several servers may be behind one proxy.

export function memory(storage, name) {
  const key = storageName(name);
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    recall: () => attempt((items) => JSON.parse(items.getItem(key))),
    /** Returns whether the value is kept. If it is not, the earlier one stays. */
    keep: (value) => attempt((items) => items.setItem(key, JSON.stringify(value))) !== null,
    forget: () => attempt((items) => items.removeItem(key)),
  };
}
