//! Reading an audio file.

use std::io::{Cursor, ErrorKind};

use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use crate::common::Outcome;

/// The mean of the channels of a WAV, FLAC or MP3 file, and its rate.
pub fn decode(mut file: Vec<u8>) -> Outcome<(Vec<f32>, u32)> {
    mark_unknown_length(&mut file);
    let stream = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
    let mut reader = symphonia::default::get_probe()
        .probe(&Hint::new(), stream, Default::default(), Default::default())
        .map_err(|error| format!("this cannot be read as WAV, FLAC or MP3 ({error})"))?;
    let track = reader.default_track(TrackType::Audio).ok_or("it has no audio")?;
    let codec = track.codec_params.as_ref().and_then(|it| it.audio()).ok_or("it has no audio")?;
    let rate = codec.sample_rate.ok_or("it has no sample rate")?;
    // An MP3, which has no depth, may only estimate its length.
    let promised = codec.bits_per_sample.and(track.num_frames).unwrap_or(0);
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default())?;

    let (mut mono, mut frames) = (Vec::new(), Vec::<f32>::new());
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A file of unknown length ends so.
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        let audio = decoder.decode(&packet)?;
        audio.copy_to_vec_interleaved(&mut frames);
        let channels = audio.spec().channels().count();
        mono.extend(frames.chunks(channels).map(|it| it.iter().sum::<f32>() / channels as f32));
    }
    if (mono.len() as u64) < promised {
        return Err(format!("it is cut short, at sample {} of {promised}", mono.len()).into());
    } else if !mono.iter().all(|sample| sample.is_finite()) {
        return Err("it has a sample that is not finite".into());
    }
    Ok((mono, rate))
}

/// A program that writes a WAV to a pipe cannot go back to fill in its length, and leaves 0 or
/// about 2 or 4 GiB there. Of these, symphonia knows only the largest.
fn mark_unknown_length(file: &mut [u8]) {
    let mut at = 12;
    while file.starts_with(b"RIFF")
        && let Some(&[a, b, c, d]) = file.get(at + 4..at + 8)
    {
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if file[at..].starts_with(b"data") && (len == 0 || len >= 0x7fff_0000 && len > file.len()) {
            file[4..8].fill(0xff);
            return file[at + 4..at + 8].fill(0xff);
        }
        at += 8 + len.next_multiple_of(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 3000;

    fn signal() -> impl Iterator<Item = i16> {
        (0..LEN as i16).map(|i| (i - 1500) * 20)
    }

    /// A stereo WAV with [`signal`] in both channels, in the highest of each sample's `bytes`.
    fn wav(bytes: u16, valid_bits: u16) -> Vec<u8> {
        let chunk =
            |tag: &[u8], body: &[u8]| [tag, &(body.len() as u32).to_le_bytes(), body].concat();
        let words =
            [0xfffe, 2, 8000, 0, 16000 * bytes, 0, 2 * bytes, 8 * bytes, 22, valid_bits, 3, 0, 1];
        let mut format = words.map(u16::to_le_bytes).concat();
        format.extend(b"\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71");
        let frame = |x| (i32::from(x) << 16).to_le_bytes()[4 - usize::from(bytes)..].repeat(2);
        let data: Vec<u8> = signal().flat_map(frame).collect();
        chunk(b"RIFF", &[b"WAVE".into(), chunk(b"fmt ", &format), chunk(b"data", &data)].concat())
    }

    #[track_caller]
    fn assert_is_signal(file: Vec<u8>) {
        let expected: Vec<f32> = signal().map(|x| f32::from(x) / 32768.0).collect();
        assert_eq!(decode(file).unwrap(), (expected, 8000));
    }

    #[test]
    fn every_depth_gives_the_same_samples() {
        for (bytes, valid_bits) in [(2, 16), (3, 20), (3, 24), (4, 24), (4, 32)] {
            assert_is_signal(wav(bytes, valid_bits));
        }
    }

    #[test]
    fn a_piped_file_is_read_to_its_end() {
        for (whole, data) in
            [(0x7fff_f03c, 0x7fff_f000), (u32::MAX, u32::MAX), (1 << 31, 1 << 31), (0, 0)]
        {
            let mut file = wav(2, 16);
            file[4..8].copy_from_slice(&whole.to_le_bytes());
            file[64..68].copy_from_slice(&data.to_le_bytes());
            assert_is_signal(file);
        }
    }

    #[test]
    fn a_cut_or_foreign_file_is_an_error() {
        let error = |file: &[u8]| decode(file.to_vec()).unwrap_err().to_string();
        assert!(error(&wav(2, 16)[..5000]).contains("cut short"));
        assert!(error(b"some text").contains("WAV, FLAC or MP3"));
    }
}
