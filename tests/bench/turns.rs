//! Lets the sides of a comparison take turns.

use std::fmt::Debug;
use std::time::Instant;

use anyhow::Result;

/// Gives each side one turn a round, and returns the seconds of each, by round. Every other round goes backwards, so
/// that no side gains from its place.
pub fn take_turns<Side: Copy + Debug>(
    case: &str,
    rounds: u8,
    sides: &[Side],
    mut turn: impl FnMut(Side, u8) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut seconds = vec![Vec::new(); sides.len()];
    for round in 1..=rounds {
        let mut order: Vec<_> = sides.iter().zip(&mut seconds).collect();
        if round % 2 == 0 {
            order.reverse();
        }
        for (&side, seconds) in order {
            let taken = turn(side, round)?;
            eprintln!("{case}, round {round}: {side:?} {taken:.2} s");
            seconds.push(taken);
        }
    }
    Ok(seconds)
}

/// The seconds that `work` takes, and its result.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let started = Instant::now();
    let result = work()?;
    Ok((started.elapsed().as_secs_f64(), result))
}

/// Round by round.
pub fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    above.iter().zip(below).map(|(above, below)| above / below).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_order_alternates_and_each_side_keeps_its_own_times() {
        let mut clock = 0.0;
        let seconds = super::take_turns("case", 3, &['a', 'b'], |_, _| {
            clock += 1.0;
            Ok(clock)
        });
        assert_eq!(seconds.unwrap(), [[1.0, 4.0, 5.0], [2.0, 3.0, 6.0]]);
    }
}
