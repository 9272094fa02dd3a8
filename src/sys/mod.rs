//! The only unsafe code, and the one place that spawns.
