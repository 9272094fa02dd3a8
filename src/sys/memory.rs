//! The C library's allocator.

/// Gives the heap's free pages back to the kernel. musl does that by itself.
pub fn return_free_pages() {
    // SAFETY: it takes no pointer, and locks each arena in turn.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
