//! Request fields and the limits that an operator sets on them.
