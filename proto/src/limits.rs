//! Sizes past which input is refused. `docs/limits.md` lists them.

const MIB: usize = 1 << 20;

/// An Ignition config, both as served and with all its files decoded.
pub const IGNITION_BYTES: usize = 64 * MIB;
/// A message from the controller, or from an operator.
pub const MESSAGE_BYTES: usize = IGNITION_BYTES + MIB;
/// A message from an enrolled agent.
pub const AGENT_MESSAGE_BYTES: usize = 4 * MIB;
/// An enrolment request, which anyone may send.
pub const ENROLL_BYTES: usize = 64 * 1024;
/// The diffs in one outcome.
pub const DIFF_BYTES: usize = 2 * MIB;
/// The rest of the changes in one outcome.
pub const CHANGE_LIST_BYTES: usize = MIB;
/// A line of a program's output; the rest of it is cut.
pub const LINE_BYTES: usize = 8 * 1024;
/// The lines in one message from an agent. With every line at its longest, they still fit.
pub const BATCH_LINES: usize = 256;
/// A profile, a pull secret or a config file.
pub const INPUT_FILE_BYTES: usize = 4 * MIB;
