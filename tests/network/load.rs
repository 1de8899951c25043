//! Both ends of the network benchmarks, as one static program. `tests/network/build-load` builds it.
//!
//!     load serve ADDRESS
//!     load ADDRESS upload|download|round-trips|connections SECONDS [IDLE-CONNECTIONS]
//!     load ADDRESS count CONNECTIONS
//!
//! A client prints one figure: MiB a second, microseconds for a round trip, or connections a second.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

const BLOCK_LEN: usize = 128 << 10;
const BLOCKS_PER_MIB: f64 = 8.0;

// A connection's first byte asks for one of these.
const UPLOAD: u8 = b'u';
const DOWNLOAD: u8 = b'd';
const ECHO: u8 = b'e';
const HANG_UP: u8 = b'h';
const IDLE: u8 = b'i';
const FORGET_IDLE: u8 = b'f';

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let figure = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => return Ok(serve(address)?),
        [address, "count", count] => {
            let (count, began): (u32, _) = (count.parse()?, Instant::now());
            (0..count).try_for_each(|_| call(address, HANG_UP))?;
            f64::from(count) / began.elapsed().as_secs_f64()
        }
        [address, test, seconds] => measure(address, test, seconds.parse()?)?,
        [address, test, seconds, idle] => {
            let idle = (0..idle.parse()?).map(|_| open(address, IDLE));
            let _idle = idle.collect::<io::Result<Vec<_>>>()?;
            let figure = measure(address, test, seconds.parse()?)?;
            call(address, FORGET_IDLE)?;
            figure
        }
        _ => return Err("the top of load.rs lists the arguments".into()),
    };
    println!("{figure:.1}");
    Ok(())
}

/// Serves one client at a time.
fn serve(address: &str) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    let (mut block, mut idle) = (vec![1; BLOCK_LEN], Vec::new());
    println!("ready");
    for client in listener.incoming() {
        // A client may leave at any moment.
        let _ = answer(client?, &mut block, &mut idle);
    }
    Ok(())
}

fn answer(mut client: TcpStream, block: &mut [u8], idle: &mut Vec<TcpStream>) -> io::Result<()> {
    let mut byte = [0];
    client.set_nodelay(true)?;
    client.read_exact(&mut byte)?;
    client.write_all(&byte)?;
    match byte[0] {
        UPLOAD => while client.read(block)? > 0 {},
        DOWNLOAD => loop {
            client.write_all(block)?;
        },
        ECHO => loop {
            client.read_exact(&mut byte)?;
            client.write_all(&byte)?;
        },
        IDLE => idle.push(client),
        FORGET_IDLE => idle.clear(),
        _ => {}
    }
    Ok(())
}

/// Returns once the server has heard the request.
fn open(address: &str, request: u8) -> io::Result<TcpStream> {
    let mut server = TcpStream::connect(address)?;
    server.set_nodelay(true)?;
    server.write_all(&[request])?;
    server.read_exact(&mut [0])?;
    Ok(server)
}

/// Returns once the server has closed the connection.
fn call(address: &str, request: u8) -> io::Result<()> {
    io::copy(&mut open(address, request)?, &mut io::sink()).map(drop)
}

fn measure(address: &str, test: &str, seconds: f64) -> io::Result<f64> {
    let span = Duration::from_secs_f64(seconds);
    let mut block = vec![1; BLOCK_LEN];
    Ok(match test {
        "upload" => {
            let mut server = open(address, UPLOAD)?;
            rate(span, || server.write_all(&block))? / BLOCKS_PER_MIB
        }
        "download" => {
            let mut server = open(address, DOWNLOAD)?;
            rate(span, || server.read_exact(&mut block))? / BLOCKS_PER_MIB
        }
        "round-trips" => {
            let mut server = open(address, ECHO)?;
            1e6 / rate(span, || server.write_all(&[0]).and_then(|()| server.read_exact(&mut [0])))?
        }
        "connections" => rate(span, || call(address, HANG_UP))?,
        _ => return Err(io::Error::other(format!("there is no test named {test}"))),
    })
}

/// Steps a second. A first, shorter span lets buffers fill and windows grow, and is not counted.
fn rate(span: Duration, mut step: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    let mut run = |span| {
        let (began, mut steps) = (Instant::now(), 0_u32);
        while began.elapsed() < span {
            step()?;
            steps += 1;
        }
        Ok(f64::from(steps) / began.elapsed().as_secs_f64())
    };
    run(span / 3).and_then(|_| run(span))
}
