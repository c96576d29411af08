//! A VNC client that is not ours, connected through `husk vnc`.

use std::time::Duration;

use husk_tests::*;
use tokio::runtime::Runtime;
use vnc::{PixelFormat, VncClient, VncConnector, VncEncoding, VncEvent, X11Event};

pub const ENTER: u32 = 0xff0d;
pub const DOWN: u32 = 0xff54;

/// A picture: its width, and the red, green and blue of each pixel.
#[derive(Default, PartialEq)]
pub struct Picture {
    pub width: usize,
    pub rgb: Vec<u8>,
}

impl Picture {
    /// What `husk screenshot` saves.
    pub fn of(husk: &Husk) -> Self {
        husk.run("husk screenshot screen.png");
        let file = std::io::Cursor::new(std::fs::read(husk.path("screen.png")).unwrap());
        let mut reader = png::Decoder::new(file).read_info().unwrap();
        let mut rgb = vec![0; reader.output_buffer_size().unwrap()];
        let width = reader.next_frame(&mut rgb).unwrap().width as usize;
        Self { width, rgb }
    }

    pub fn lit_pixels(&self) -> usize {
        self.rgb.chunks(3).filter(|pixel| *pixel != [0; 3]).count()
    }
}

pub struct Viewer {
    client: VncClient,
    runtime: Runtime,
    picture: Picture,
    _forwarder: Process,
}

impl Viewer {
    pub fn connect(husk: &Husk, encoding: VncEncoding) -> Self {
        let netns = Netns::new();
        netns.shell("ip link set lo up");
        let mut forwarder = netns.enter(|| husk.spawn("husk vnc"));
        let address = forwarder.stdout.line_after("vnc://");
        let stream = netns.enter(|| std::net::TcpStream::connect(address).unwrap());
        stream.set_nonblocking(true).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let client = runtime.block_on(async {
            let connector = VncConnector::new(tokio::net::TcpStream::from_std(stream)?)
                .set_auth_method(async { Ok(String::new()) })
                .add_encoding(encoding)
                .add_encoding(VncEncoding::DesktopSizePseudo)
                .set_pixel_format(PixelFormat::rgba());
            connector.build()?.try_start().await?.finish()
        });
        Self {
            client: client.unwrap(),
            runtime,
            picture: Picture::default(),
            _forwarder: forwarder,
        }
    }

    /// The client's tasks run only while this thread is in its runtime, hence the pause.
    fn send(&self, event: X11Event) {
        self.runtime.block_on(async {
            self.client.input(event).await.unwrap();
            tokio::time::sleep(Duration::from_millis(30)).await;
        });
    }

    pub fn press(&self, keysym: u32) {
        self.send(X11Event::KeyEvent((keysym, true).into()));
        self.send(X11Event::KeyEvent((keysym, false).into()));
    }

    pub fn type_line(&self, text: &str) {
        text.chars()
            .for_each(|character| self.press(character.into()));
        self.press(ENTER);
    }

    pub fn point(&self, x: u16, y: u16, buttons: u8) {
        self.send(X11Event::PointerEvent((x, y, buttons).into()));
    }

    fn refresh(&mut self) {
        self.send(X11Event::Refresh);
        while let Some(event) = self.runtime.block_on(self.client.poll_event()).unwrap() {
            let Picture { width, rgb } = &mut self.picture;
            match event {
                VncEvent::SetResolution(screen) => {
                    *width = screen.width.into();
                    *rgb = vec![0; *width * usize::from(screen.height) * 3];
                }
                VncEvent::RawImage(area, pixels) => {
                    for (index, pixel) in pixels.chunks(4).enumerate() {
                        let x = usize::from(area.x) + index % usize::from(area.width);
                        let y = usize::from(area.y) + index / usize::from(area.width);
                        rgb[(y * *width + x) * 3..][..3].copy_from_slice(&pixel[..3]);
                    }
                }
                other => panic!("the viewer got {other:?}"),
            }
        }
    }

    /// Waits until the client shows what a screenshot does, and that is not all black.
    #[track_caller]
    pub fn synchronize(&mut self, husk: &Husk) -> &Picture {
        wait_until("the viewer to show the screen", || {
            let screenshot = Picture::of(husk);
            (0..10).any(|_| {
                self.refresh();
                self.picture == screenshot && screenshot.lit_pixels() > 0
            })
        });
        &self.picture
    }
}
