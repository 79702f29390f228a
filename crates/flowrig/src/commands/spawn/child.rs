//! A copy of this program, alone or as the ranks of an `mpiexec`, that cannot outlive the process that starts it.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

/// A parent looks this often for a child that has ended.
pub const POLL: Duration = Duration::from_millis(50);
/// A child gets its arguments in numbered variables. Any user can read a command line, which may hold keys, and
/// `mpiexec` would take an argument `:` as its own.
const ARGUMENT_VARIABLE: &str = "FLOWRIG_ARGUMENT_";
/// This script sends its process group a SIGTERM for each line that it reads, and kills the group at the end of its
/// input. The system closes that pipe however the parent ends, also by SIGKILL.
const GUARD: &str = "trap '' HUP INT TERM; while read -r line; do kill -s TERM 0; done; kill -s KILL 0";
/// A child that serves prints this and its port when it is ready.
const READY: &str = "flowrig is ready on port ";
/// These keep MPI's own ports on loopback, since the ranks are all on this host.
const INTERFACE_VARIABLES: [&str; 4] = ["HYDRA_IFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE"];

/// Returns the expanded command line that a parent has passed on, or else this process's own. That is expanded only
/// once, so a worker that starts again has the same flags, whatever has become of their file.
pub fn arguments() -> &'static [OsString] {
    static ARGUMENTS: LazyLock<Vec<OsString>> = LazyLock::new(|| {
        let passed = Vec::from_iter((0..).map_while(|index| std::env::var_os(format!("{ARGUMENT_VARIABLE}{index}"))));
        if passed.is_empty() { crate::cli::expand(std::env::args_os().collect()) } else { passed }
    });
    &ARGUMENTS
}

/// Says whether this process was started by another flowrig.
pub fn is_child() -> bool {
    std::env::var_os(format!("{ARGUMENT_VARIABLE}0")).is_some()
}

/// Tells any parent that this server is ready.
pub fn report_ready(port: u16) {
    if is_child() {
        writeln!(std::io::stdout(), "{READY}{port}").ok();
    }
}

/// How to run this process's command again.
#[derive(Clone)]
pub struct Rerun {
    /// This has the launcher and the number of ranks, if there are several.
    pub ranks: Option<(PathBuf, usize)>,
    /// These replace the user's flags of the same names.
    pub flags: Vec<String>,
}

impl Rerun {
    pub fn command(&self) -> Result<Command> {
        // This is asked once, since the system gives a path that does not exist after an upgrade has replaced the file.
        static PROGRAM: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::current_exe().ok());
        let program = PROGRAM.as_ref().context("cannot find flowrig's own file")?;
        let mut command = Command::new(self.ranks.as_ref().map_or(program, |(mpiexec, _)| mpiexec));
        if let Some((_, count)) = &self.ranks {
            // Within a cluster's allocation, the launcher would otherwise spread the ranks over its hosts.
            command.args(["-host", &format!("localhost:{count}"), "-n", &count.to_string()]).arg(program);
            let unset = INTERFACE_VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_none());
            command.envs(unset.map(|name| (name, if cfg!(target_os = "macos") { "lo0" } else { "lo" })));
        }
        let mut arguments = arguments().to_vec();
        // The subcommand is there only for those who read a list of processes.
        command.args(arguments.get(1));
        let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
        arguments.splice(end..end, self.flags.iter().map(OsString::from));
        let numbered = arguments.iter().enumerate();
        command.envs(numbered.map(|(index, argument)| (format!("{ARGUMENT_VARIABLE}{index}"), argument)));
        command.stdin(Stdio::null());
        Ok(command)
    }
}

/// A running child. Dropping this kills it.
pub struct Child {
    pub process: process::Child,
    guard: process::Child,
}

impl Child {
    /// Starts the guard and then the child in its process group, so that the child is never without one. A group of its
    /// own also keeps a terminal's Ctrl-C from the child, and leaves it to the parent what that means.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", GUARD]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = spawn_in_group(&mut guard, 0)?;
        Ok(Self { process: spawn_in_group(command, guard.id())?, guard })
    }

    /// Starts a server, whose port is sent once it is ready. The rest of its standard output is passed on.
    pub fn spawn_server(command: &mut Command) -> Result<(Self, Receiver<u16>)> {
        let mut child = Self::spawn(command.stdout(Stdio::piped()))?;
        let output = child.process.stdout.take().expect("it has just been piped");
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match line.rsplit_once(READY).and_then(|(_, port)| port.parse().ok()) {
                    Some(port) => sender.send(port).ok(),
                    None => writeln!(std::io::stdout(), "{line}").ok(),
                };
            }
        });
        Ok((child, receiver))
    }

    /// Sends a SIGTERM. The first makes a server drain, and the second cuts that short. The server must be ready, since
    /// `mpiexec` loses a signal that comes before its ranks have started.
    pub fn ask_to_stop(&mut self) {
        if let Some(lines) = &mut self.guard.stdin {
            writeln!(lines).ok();
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        for process in [&mut self.process, &mut self.guard] {
            process.kill().ok();
            process.wait().ok();
        }
    }
}

/// Starts a process in the group of `leader`, or in a new one if that is 0.
#[cfg_attr(not(unix), expect(unused_variables))]
fn spawn_in_group(command: &mut Command, leader: u32) -> Result<process::Child> {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, leader.cast_signed());
    command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))
}
