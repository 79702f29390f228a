//! From a conversation to its token ids.
