//! Finds the address that answers, without waiting for one that is silent.

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

/// An address has this long to itself, so that a controller with several addresses is seldom dialled twice.
const HEAD_START: Duration = Duration::from_millis(500);

/// The first success, or else every failure. Each address is dialled when the one before has failed or had its head
/// start. While one is silent, those that have failed are dialled again: a standby may be about to take over.
pub async fn first_to_answer<T, E, F>(addresses: usize, dial: impl Fn(usize) -> F) -> Result<T, Vec<E>>
where
    F: Future<Output = Result<T, E>>,
{
    let attempt = |address: usize| dial(address).map(move |result| (address, result));
    let (mut waiting, mut running) = (0..addresses, FuturesUnordered::new());
    let (mut failed, mut failures) = (Vec::new(), Vec::new());
    let mut repeats = FuturesUnordered::new();
    loop {
        running.extend(waiting.next().map(attempt));
        tokio::select! {
            ended = running.next() => match ended {
                Some((_, Ok(answer))) => return Ok(answer),
                Some((address, Err(failure))) => {
                    failed.push(address);
                    failures.push(failure);
                }
                None => return Err(failures),
            },
            Some((address, result)) = repeats.next() => match result {
                Ok(answer) => return Ok(answer),
                Err(_) => failed.push(address),
            },
            () = tokio::time::sleep(HEAD_START) => repeats.extend(failed.drain(..).map(attempt)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_costs_its_head_start_and_a_closed_one_nothing() {
        let race = async |addresses: &[(u64, Result<char, char>)]| {
            let started = Instant::now();
            let attempt = async |(seconds, answer): (u64, _)| {
                sleep(Duration::from_secs(seconds)).await;
                answer
            };
            (first_to_answer(addresses.len(), |index| attempt(addresses[index])).await, started.elapsed().as_millis())
        };
        assert_eq!(race(&[(20, Err('a')), (0, Ok('b'))]).await, (Ok('b'), 500));
        assert_eq!(race(&[(0, Err('a')), (0, Ok('b'))]).await, (Ok('b'), 0));
        assert_eq!(race(&[(3, Ok('a')), (0, Err('b'))]).await, (Ok('a'), 3000));
        assert_eq!(race(&[(3, Err('a')), (0, Err('b'))]).await, (Err(vec!['b', 'a']), 3000));
        assert_eq!(race(&[]).await, (Err(vec![]), 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_standby_that_takes_over_is_found_while_the_other_address_is_still_silent() {
        let started = Instant::now();
        let dial = async |index| {
            let is_standby = index == 1;
            sleep(Duration::from_secs(if is_standby { 0 } else { 20 })).await;
            if is_standby && started.elapsed() >= Duration::from_secs(4) { Ok(()) } else { Err(()) }
        };
        assert_eq!((first_to_answer(2, dial).await, started.elapsed().as_secs()), (Ok(()), 4));
    }
}
