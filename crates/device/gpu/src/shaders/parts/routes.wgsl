// `routes` is the buffer that lists each expert's rows. Its sections start at these words, and experts.rs explains
// them.
const TASK_COUNT = 0u;
const PAIR_COUNTS = 1u;
const TASKS = {{ first_task }}u;
const LISTS = {{ first_list }}u;
const NOT_HELD = 0xFFFFFFFFu;
