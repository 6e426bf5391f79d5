import js from "@eslint/js";
import globals from "globals";

// The dashboard's files of the first release, which are older than this check. Every other
// JavaScript file is linted, so this list only ever shrinks.
const NOT_LINTED = [
  "core/api.js",
  "core/changes.js",
  "core/dom.js",
  "core/feeds.js",
  "core/format.js",
  "core/route.js",
  "core/screen.js",
  "core/session.js",
  "core/storage.js",
  "main.js",
  "pages/admin/approvals.js",
  "pages/admin/audit.js",
  "pages/admin/budgets.js",
  "pages/admin/limits.js",
  "pages/admin/nodes.js",
  "pages/admin/tabs.js",
  "pages/admin/usage.js",
  "pages/admin/users.js",
  "pages/job.js",
  "pages/jobs.js",
  "pages/overview.js",
  "pages/queues.js",
  "parts/basics.js",
  "parts/charts.js",
  "parts/dialog.js",
  "parts/digest.js",
  "parts/frame.js",
  "parts/gpu-map.js",
  "parts/job-actions.js",
  "parts/job-words.js",
  "parts/log.js",
  "parts/manifest.js",
  "parts/sign-in.js",
  "parts/submit.js",
  "parts/terminal.js",
  "parts/timeline.js",
  "parts/toast.js",
];

export default [
  { ignores: [".*/", "build/", "dist/", ...NOT_LINTED.map((file) => `src/dibs/web/static/${file}`)] },
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" } },
  { files: ["src/dibs/web/static/**/*.js"], languageOptions: { globals: globals.browser } },
];
