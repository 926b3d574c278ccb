//! The wall clock and the disks, as the simulated programs see them.
//!
//! These functions take the place of the C library's in this one test program. That is the only way to give the
//! product's own code, rustls and SQLite a stepped clock or a full disk without a switch in the product.

#![allow(unsafe_code, reason = "it replaces functions of the C library")]

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::libc;

/// Every world's. SQLite writes from a thread of its own.
static FULL_DISKS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

thread_local! {
    /// Of the process whose turn it is.
    pub static WALL_CLOCK_MS: Cell<Option<i64>> = const { Cell::new(None) };
    /// The inodes whose content a power cut would lose.
    pub static UNSYNCED: RefCell<BTreeSet<u64>> = const { RefCell::new(BTreeSet::new()) };
    /// Runs once, in place of the next `fsync`: a file is then written, and not yet renamed.
    pub static AT_NEXT_SYNC: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

pub fn set_full(root: &Path, is_full: bool) {
    let mut full = FULL_DISKS.lock().unwrap();
    full.retain(|other| other != root);
    full.extend(is_full.then(|| root.into()));
}

fn regular_file(descriptor: c_int) -> Option<(PathBuf, u64)> {
    let link = format!("/proc/self/fd/{descriptor}");
    let path = fs::read_link(&link).ok().filter(|path| path.starts_with(crate::world::SCRATCH))?;
    Some((path, fs::metadata(link).ok()?.ino()))
}

fn is_on_a_full_disk(path: &Path) -> bool {
    let is_on_disk = |inside: &Path| !inside.starts_with("run") && !inside.starts_with("proc");
    FULL_DISKS.lock().unwrap().iter().any(|root| path.strip_prefix(root).is_ok_and(is_on_disk))
}

fn no_space() -> isize {
    Errno::ENOSPC.set();
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    // SAFETY: the caller passes room for one timespec.
    unsafe {
        match WALL_CLOCK_MS.get().filter(|_| clock == libc::CLOCK_REALTIME) {
            Some(ms) => time.write(libc::timespec { tv_sec: ms / 1000, tv_nsec: ms % 1000 * 1_000_000 }),
            None => return libc::syscall(libc::SYS_clock_gettime, clock, time) as c_int,
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(descriptor: c_int, bytes: *const c_void, count: usize) -> isize {
    if let Some((path, inode)) = regular_file(descriptor) {
        if is_on_a_full_disk(&path) {
            return no_space();
        }
        UNSYNCED.with_borrow_mut(|unsynced| unsynced.insert(inode));
    }
    // SAFETY: the caller's arguments go to the kernel as they are.
    unsafe { libc::syscall(libc::SYS_write, descriptor, bytes, count) as isize }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(descriptor: c_int, bytes: *const c_void, count: usize, offset: i64) -> isize {
    let any_is_full = !FULL_DISKS.lock().unwrap().is_empty();
    if any_is_full && regular_file(descriptor).is_some_and(|(path, _)| is_on_a_full_disk(&path)) {
        return no_space();
    }
    // SAFETY: the caller's arguments go to the kernel as they are.
    unsafe { libc::syscall(libc::SYS_pwrite64, descriptor, bytes, count, offset) as isize }
}

/// The files are in memory, so there is nothing to wait for.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    match (AT_NEXT_SYNC.take(), regular_file(descriptor)) {
        (Some(interrupt), _) => interrupt(),
        (None, Some((_, inode))) => drop(UNSYNCED.with_borrow_mut(|unsynced| unsynced.remove(&inode))),
        (None, None) => {}
    }
    0
}

/// Each disk has 100 GiB free, or nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn statvfs(path: *const c_char, stats: *mut libc::statvfs) -> c_int {
    // SAFETY: the caller passes a C string, and room for one statvfs, whose fields are all numbers.
    unsafe {
        let is_full = is_on_a_full_disk(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).as_ref());
        stats.write(std::mem::zeroed());
        ((*stats).f_frsize, (*stats).f_bavail) = (1 << 20, if is_full { 0 } else { 100 << 10 });
    }
    0
}
