// Where `routes` holds what; experts.rs explains it.
const TASK_COUNT = 0u;
const PAIR_COUNTS = 1u;
const TASKS = {{ first_task }}u;
const LISTS = {{ first_list }}u;
const NOT_HELD = 0xFFFFFFFFu;
