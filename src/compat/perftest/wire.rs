//! Encodes and decodes the messages of perftest's side channel: versions, and the details of queue pairs.

use rdmakit_verbs::{Gid, Lid, Psn, QpNumber, RemoteAddress, RemoteKey};
use std::fmt;

/// perftest's internal version, in hundredths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) u32);

impl Version {
    /// The version that rdmakit claims. Every release from 5.70 on accepts it, and only 6.28 then negotiates.
    pub(super) const OURS: Self = Self(624);
    pub(super) const OLDEST: Self = Self(570);
    pub(super) const NEGOTIATES: Self = Self(628);
    pub(super) const LEN: usize = 16;

    pub(super) fn encode(self) -> Vec<u8> {
        let mut bytes = self.to_string().into_bytes();
        bytes.resize(Self::LEN, 0);
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let number: f64 = str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()?.parse().ok()?;
        (1.0..100.0).contains(&number).then(|| Self((number * 100.0).round() as u32))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0 / 100, self.0 % 100)
    }
}

/// How a [`QpInfo`] is encoded. Nothing on the wire announces the form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Text,
    TextWithGid,
    /// Over librdmacm. From 6.29 on it has 8 bytes more in the middle.
    Binary {
        gap: usize,
    },
}

impl Form {
    /// The byte at which the text with a GID has a colon, and the text without one a digit.
    pub(super) const GID_COLON_OFFSET: usize = 52;

    pub(super) fn len(self) -> usize {
        match self {
            Self::Text => 59,
            Self::TextWithGid => 108,
            Self::Binary { gap } => 56 + gap,
        }
    }
}

/// What the peer needs to know of one queue pair. Sending the first queue pair's again is also every barrier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct QpInfo {
    pub(super) lid: Lid,
    pub(super) reads: u8,
    pub(super) qp: QpNumber,
    pub(super) psn: Psn,
    pub(super) target: RemoteAddress,
    pub(super) gid: Gid,
}

impl QpInfo {
    pub(super) fn encode(&self, form: Form, gid_index: Option<u8>) -> Vec<u8> {
        let numbers =
            [self.lid.0.into(), self.reads.into(), self.qp.get(), self.psn.get(), self.target.key.0];
        let ([lid, reads, qp, psn, key], address) = (numbers, self.target.address);
        let head = format!("{lid:04x}:{reads:04x}:{qp:06x}:{psn:06x}:{key:08x}:{address:016x}:");
        match form {
            Form::Text => format!("{head}00000000\0").into_bytes(),
            Form::TextWithGid => {
                format!("{head}{}00000000:\0", self.gid.octets().map(|byte| format!("{byte:02x}:")).concat())
                    .into_bytes()
            }
            Form::Binary { gap } => {
                let (numbers, index) =
                    (numbers.map(u32::to_be_bytes), gid_index.map_or(-1, i32::from).to_be_bytes());
                [
                    numbers.as_flattened(),
                    &[0; 4],
                    &address.to_be_bytes(),
                    &vec![0; gap],
                    &self.gid.octets(),
                    &[0; 4],
                    &index,
                ]
                .concat()
            }
        }
    }

    pub(super) fn decode(bytes: &[u8], form: Form) -> Option<Self> {
        let (mut numbers, mut gid) = ([0; 6], [0; 16]);
        if let Form::Binary { gap } = form {
            for (number, word) in numbers.iter_mut().zip(bytes.get(..20)?.as_chunks().0) {
                *number = u32::from_be_bytes(*word).into();
            }
            numbers[5] = u64::from_be_bytes(*bytes.get(24..)?.first_chunk()?);
            gid = *bytes.get(32 + gap..)?.first_chunk()?;
        } else {
            let mut fields =
                str::from_utf8(bytes).ok()?.split(':').map(|field| u64::from_str_radix(field, 16).ok());
            for number in &mut numbers {
                *number = fields.next()??;
            }
            for byte in gid.iter_mut().filter(|_| form == Form::TextWithGid) {
                *byte = fields.next()??.try_into().ok()?;
            }
        }
        let [lid, reads, qp, psn, key, address] = numbers;
        Some(Self {
            lid: Lid(lid.try_into().ok()?),
            reads: reads.try_into().unwrap_or(u8::MAX),
            qp: QpNumber::new(qp.try_into().ok()?),
            psn: Psn::new(psn.try_into().ok()?),
            target: RemoteAddress { address, key: RemoteKey(key.try_into().ok()?) },
            gid: gid.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &[u8] = b"0007:0010:000012:abcdef:00000366:0000562c5046f000:\
        00:00:00:00:00:00:00:00:00:00:ff:ff:c6:12:00:01:00000000:\0";

    #[test]
    fn qp_info_survives_each_form_at_its_length() {
        let key = QpInfo::decode(TEXT, Form::TextWithGid).unwrap();
        assert_eq!(
            (key.reads, key.target.address, key.gid.ip().to_string()),
            (16, 0x562c_5046_f000, "198.18.0.1".into())
        );
        assert_eq!(key.encode(Form::TextWithGid, None), TEXT);
        for form in [Form::Text, Form::TextWithGid, Form::Binary { gap: 0 }, Form::Binary { gap: 8 }] {
            let bytes = key.encode(form, Some(1));
            let gid = if form == Form::Text { [0; 16].into() } else { key.gid };
            assert_eq!(
                (bytes.len(), QpInfo::decode(&bytes, form)),
                (form.len(), Some(QpInfo { gid, ..key }))
            );
            assert_eq!(QpInfo::decode(&bytes[..20], form), None);
        }
    }

    #[test]
    fn only_a_plausible_version_is_one() {
        assert_eq!(Version::decode(&Version(606).encode()), Some(Version(606)));
        for text in ["GET / HTTP/1.1\r\n", "nan\0", "1e9\0", "\0"] {
            assert_eq!(Version::decode(text.as_bytes()), None);
        }
    }
}
