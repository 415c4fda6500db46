//! Keeps glibc's allocator from holding on to memory that is not in use.

/// glibc gives each thread a heap that stays as large as it ever was. Call it before any thread is started.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread is there to be allocating.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// With one heap, this halves a busy collector's memory. A recorder would pay for it in CPU time.
pub fn return_large_buffers_at_once() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks.
    unsafe {
        // Above the window of over 2 MiB that tonic's zstd decoder takes for every batch.
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 3 << 20);
        // Small blocks would be set aside when they are freed, and all be joined again for each such window.
        nix::libc::mallopt(nix::libc::M_MXFAST, 0);
        // Otherwise the batches of each segment would be given back, and faulted in again for the next.
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 32 << 20);
    }
}

/// Gives back what was needed only to start, as for parsing flags and compiling patterns.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
