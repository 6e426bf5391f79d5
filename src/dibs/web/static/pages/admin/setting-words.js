// What each setting is called on the page, and how its value is written.

import { duration } from "../../core/format.js";

export const GROUPS = {
  "The lab's machines": {
    local_job_max_concurrent: "GPU jobs at once on the server's machine (until it is set, only training configs)",
    local_gpu_max_concurrent: "GPUs that those may hold",
    cpu_job_max_concurrent: "Jobs without GPUs or CPUs, on each node",
    default_time_limit: "Time limit of a job that states none",
    max_time_limit: "Longest time limit, and the default if there is none above",
    enforce_memory: "Stop a job that takes more memory than it asked for",
  },
  Fairness: {
    enable_fair_share: "Fair share: who has used least goes first",
    fair_share_half_life: "Half-life of past use",
    user_max_gpus: "GPUs that one person may hold",
    preemption: "Higher priority evicts lower in its queue",
    min_runtime_seconds: "Shortest run before an eviction",
  },
  "The cloud": {
    max_concurrent: "Cloud jobs at once",
    user_max_concurrent: "Of those, for one person",
    team_max_concurrent: "Of those, for one team",
  },
  Access: {
    job_visibility: "Whose jobs a researcher sees",
    viewers_can_submit: "Viewers may submit",
  },
  "Signing up by Unix group": {
    signup_groups: "Groups whose members become users, each GROUP or GROUP:TEAM",
    signup_role: "Their role",
    signup_team: "Their team, if their group names none",
    signup_gpu_hours: "Each one's budget of GPU-hours",
    signup_usd: "Each one's budget of dollars",
    signup_budget_per: "The period of those budgets",
    signup_budget_action: "For a job that would go over one",
  },
  "Logs of ended jobs": {
    max_log_age: "Removed this long after the job's end, like 90d",
    max_log_storage: "Removed, oldest first, when all logs take more, like 100Gi",
  },
};
// A setting that is named nowhere here shows under its own name.
export const OTHERS = {
  quota_mode: "How queues share: by what they deserve (capacity), or by weight (proportion)",
  starvation_threshold_minutes: "Minutes of waiting after which a job moves up",
  cancel_settle_seconds: "Pause in a person's starts after they cancel a running job",
  max_attempts: "Attempts of a job that keeps being lost",
  max_grace: "Longest time that a job may take to stop",
  detached_idle_timeout: "Time after which a detached, idle interactive job is cancelled",
  worker_heartbeat_seconds: "Time between a worker's heartbeats",
  worker_timeout_seconds: "Silence after which a worker counts as away",
  fence: "Stop the jobs of a worker that is cut off, and queue them again",
  drain_after_launch_failures: "Failures in a row that rest a worker or a GPU",
  max_snapshot_storage: "Room for one person's snapshots",
  max_unfetched: "Results that one person may leave on workers",
  polling_enabled: "Also go through the queue every 5 seconds",
  default_unix_user: "Unix account of users who are linked to none",
  trusted_users: "Whose jobs may run as the server's own account",
  trusted_workers: "Workers on which a Slurm script may submit jobs for any node",
  launcher: "Command that trains a config",
  default_image: "Image of a job on Kubernetes that names none",
  config_cwd: "Directory in which configs run",
  config_env_file: "File of variables for every config",
  h100_usd_per_gpu_second: "Dollars for a second of an H100 in the cloud",
  l40s_usd_per_gpu_second: "Dollars for a second of an L40S in the cloud",
};
export const CHOICES = {
  job_visibility: ["all", "team", "own"],
  quota_mode: ["auto", "capacity", "proportion"],
  signup_role: ["viewer", "researcher", "lead"],
  signup_budget_per: ["month", "week", "day"],
  signup_budget_action: ["block", "approve", "warn"],
};
const DURATION = /_(seconds|time_limit|half_life|grace|timeout|age)$/;
const SIZE = /_(storage|unfetched)$/;
const SIZE_UNITS = { Ti: 2 ** 40, T: 1e12, Gi: 2 ** 30, G: 1e9, Mi: 2 ** 20, M: 1e6 };
// What -1 stands for. Only the audit trail of the first release has it.
const STAND_INS = { cpu_job_max_concurrent: "the core count" };

/** Writes a value as it would be typed, with nothing rounded away. */
export function written(name, value) {
  if (value == null) return "none";
  if (value === -1 && name in STAND_INS) return STAND_INS[name];
  if (DURATION.test(name)) return Number.isInteger(value) ? duration(value, 4).replaceAll(" ", "") : `${value}s`;
  const unit = SIZE.test(name) && Object.keys(SIZE_UNITS).find((each) => value % SIZE_UNITS[each] === 0);
  return unit ? `${value / SIZE_UNITS[unit]}${unit}` : String(value);
}

/** Says what a setting brings about beyond its label, given all the settings. */
export function sideEffect(name, { default_time_limit: usual, max_time_limit: most }) {
  if (!name.endsWith("_time_limit") || !most || (usual && usual <= most)) return null;
  return `A job that states no time limit gets the longest, ${written(name, most)}, and is stopped then.`;
}
