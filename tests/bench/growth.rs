//! Runs the same commands on a small input and on a large one, and compares their time and peak memory.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::print_figures;
use crate::network::SERVICES_IPV4;
use crate::process::last_lines;
use crate::product::CONTROLLER_PORT;
use crate::{Lab, Node, Run};

/// The unit of `/proc/PID/stat`.
const TICKS_A_SECOND: f64 = 100.0;

/// Named figures of one run.
type Sample = Vec<(&'static str, f64)>;

#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub lab: &'a Lab,
    pub rounds: u8,
    pub as_json: bool,
}

impl Comparison<'_> {
    /// `work` makes an input of the size that it is given, and measures the same commands each time.
    pub fn of(self, input: &str, sizes: [usize; 2], work: impl Fn(&mut Meter, usize) -> Result<()>) -> Result<()> {
        let measure = |size| {
            eprintln!("{input}: {size}");
            let mut meter = Meter { lab: self.lab.clone(), rounds: self.rounds, node: None, samples: Vec::new() };
            work(&mut meter, size).map(|()| meter.samples)
        };
        for ((command, small), (_, large)) in measure(sizes[0])?.into_iter().zip(measure(sizes[1])?) {
            let mut figures = vec![("input_ratio".to_string(), vec![sizes[1] as f64 / sizes[0] as f64])];
            for (index, (name, _)) in small[0].iter().enumerate() {
                let [small, large] =
                    [&small, &large].map(|runs| runs.iter().map(|run| run[index].1).collect::<Vec<_>>());
                let ratios = large.iter().zip(&small).map(|(large, small)| large / small);
                let ratios = ratios.filter(|ratio| ratio.is_finite()).collect();
                let sides = [("small", small), ("large", large), ("ratio", ratios)];
                figures.extend(sides.map(|(side, samples)| (format!("{name}_{side}"), samples)));
            }
            let figures = figures.iter().map(|(name, samples)| (name.as_str(), samples.clone()));
            print_figures(&format!("{input}: {command}"), small.len().try_into()?, figures, self.as_json);
        }
        Ok(())
    }
}

pub struct Meter {
    lab: Lab,
    rounds: u8,
    node: Option<Node>,
    samples: Vec<(String, Vec<Sample>)>,
}

impl Meter {
    /// Starts the controller anew, and the agent that is to be measured, so that neither holds earlier work's memory.
    pub fn start_afresh(&mut self, node: Option<&Node>) -> Result<()> {
        self.lab.kill_controller()?;
        self.lab.start_controller()?;
        self.node = node.cloned();
        node.map_or(Ok(()), |node| {
            node.sh("systemctl restart okdctl-agent").and_then(|_| node.wait_for_agent("online"))
        })
    }

    /// From the controller's launch to its first answer from the store.
    pub fn controller_start(&mut self) -> Result<()> {
        for _ in 0..self.rounds {
            self.lab.kill_controller()?;
            let (controller, mut serve) = (self.lab.daemon("controller"), self.lab.command("okdctl-controller"));
            self.lab.add_serve_arguments(&mut serve, "controller", CONTROLLER_PORT, SERVICES_IPV4)?;
            fs::write(&controller.log_file, "")?;
            let started = Instant::now();
            controller.start(&mut serve)?;
            // `wait_for` pauses about as long as a start takes.
            while !controller.log().contains("listening on") {
                ensure!(!controller.has_ended(), "the controller has ended: {}", controller.log());
                std::thread::sleep(Duration::from_millis(1));
            }
            self.lab.okdctl(&["get", "operations"]).run()?;
            let seconds = started.elapsed().as_secs_f64();
            self.record("controller start", vec![("seconds", seconds), ("controller_mib", self.usage()?[0].peak_mib)]);
        }
        Ok(())
    }

    /// In each round, as text and then as JSON.
    pub fn both(&mut self, name: &str, line: &str, exit: i32) -> Result<()> {
        self.repeat(name, line, exit)?;
        self.repeat(&format!("{name} -o json"), &format!("{line} -o json"), exit)
    }

    pub fn repeat(&mut self, name: &str, line: &str, exit: i32) -> Result<()> {
        (0..self.rounds).try_for_each(|_| self.once(name, line, exit))
    }

    /// Runs `line`, whose words are parted by spaces, in the lab's folder.
    pub fn once(&mut self, name: &str, line: &str, exit: i32) -> Result<()> {
        let mut command = self.lab.command("time");
        command.args(["--quiet", "--format=%M %U %S", "--output=bench.usage"]).args(line.split(' '));
        command.current_dir(self.lab.dir()).stdout(File::create(self.lab.path("bench.out"))?);
        let before = self.usage()?;
        let started = Instant::now();
        let outcome = command.outcome()?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(
            outcome.code == Some(exit),
            "`{line}` ended with {:?}:\n{}",
            outcome.code,
            last_lines(&outcome.stderr, 20)
        );

        let (own, after) = (fs::read_to_string(self.lab.path("bench.usage"))?, self.usage()?);
        let [kibibytes, user, system] = own.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..]
        else {
            anyhow::bail!("time wrote {own:?}")
        };
        // An agent that has rebooted meanwhile is another process, and says nothing of the work before.
        let daemons = ["controller_mib", "agent_mib"].into_iter().zip(before.iter().zip(&after));
        let daemons: Vec<_> = daemons.filter(|(_, (before, after))| before.identity == after.identity).collect();
        let cpu: f64 = daemons.iter().map(|(_, (before, after))| after.cpu_seconds - before.cpu_seconds).sum();
        let mut sample =
            vec![("seconds", seconds), ("cpu_seconds", user + system + cpu), ("cli_mib", kibibytes / 1024.0)];
        sample.extend(daemons.iter().map(|(name, (_, after))| (*name, after.peak_mib)));
        self.record(name, sample);
        Ok(())
    }

    /// The standard output of the last command.
    pub fn output(&self) -> Result<String> {
        Ok(fs::read_to_string(self.lab.path("bench.out"))?)
    }

    pub fn newest_operation(&self) -> Result<String> {
        self.lab.okdctl(&["get", "operations", "--limit=1", "-o", "name"]).run()
    }

    /// Times `operation watch` and `operation trace` on the newest operation, which ended with `exit`.
    pub fn replay(&mut self, exit: i32) -> Result<()> {
        let id = self.newest_operation()?;
        self.both("operation watch", &format!("okdctl operation watch {id}"), exit)?;
        self.both("operation trace", &format!("okdctl operation trace {id}"), 0)
    }

    pub fn record(&mut self, name: &str, sample: Sample) {
        match self.samples.iter_mut().find(|(known, _)| known == name) {
            Some((_, runs)) => runs.push(sample),
            None => self.samples.push((name.into(), vec![sample])),
        }
    }

    /// The controller's, then the agent's. Each call starts their peaks anew.
    fn usage(&self) -> Result<Vec<Usage>> {
        let script = |pid: &str| format!("cd /proc/{pid}; cat stat; grep VmHWM status; echo 5 >clear_refs");
        let controller = self.lab.daemon("controller").process().context("the controller has ended")?;
        let mut all = vec![self.lab.command("sh").args(["-ec", &script(&controller.pid.to_string())]).run()?];
        let agent = script("$(systemctl show --property=MainPID --value okdctl-agent)");
        all.extend(self.node.as_ref().map(|node| node.sh(&agent)).transpose()?);
        all.iter().map(|text| Usage::parse(text).with_context(|| format!("/proc holds {text:?}"))).collect()
    }
}

struct Usage {
    /// When the process started.
    identity: f64,
    cpu_seconds: f64,
    peak_mib: f64,
}

impl Usage {
    fn parse(text: &str) -> Option<Self> {
        let (stat, peak) = text.rsplit_once(") ")?.1.split_once("VmHWM:")?;
        let field = |text: &str, index| text.split_whitespace().nth(index)?.parse::<f64>().ok();
        Some(Self {
            identity: field(stat, 19)?,
            cpu_seconds: (field(stat, 11)? + field(stat, 12)?) / TICKS_A_SECOND,
            peak_mib: field(peak, 0)? / 1024.0,
        })
    }
}
