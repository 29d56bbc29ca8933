"""Look up the DNS records that `getaddrinfo` cannot return, at the host's name servers."""

import struct

import dns.exception
import dns.name
import dns.rdatatype
import dns.resolver

from smolpack.network.dns import NO_ERROR, NO_SUCH_NAME, Records

_SECONDS = 8  # a guest gives up after two tries of five seconds
_RECORD = struct.Struct("!HHIH")
_ALIASES = (dns.rdatatype.CNAME, dns.rdatatype.DNAME)


def records_of(name: str, kind: int) -> Records | None:
    """Return the records of one type, and the aliases before them. None means that it failed."""
    asked = dns.name.from_text(name)
    try:
        # A new resolver reads /etc/resolv.conf again, which changes as a laptop moves.
        answer = dns.resolver.Resolver().resolve(
            asked, dns.rdatatype.RdataType.make(kind), raise_on_no_answer=False, lifetime=_SECONDS
        )
    except dns.resolver.NXDOMAIN:
        return Records(NO_SUCH_NAME)
    except (dns.exception.DNSException, OSError):
        return None
    records = []
    for each in answer.response.answer:
        if each.rdtype == kind or each.rdtype in _ALIASES:
            owner = b"\xc0\x0c" if each.name == asked else each.name.to_wire() or b""
            for data in (record.to_wire() or b"" for record in each):
                fields = _RECORD.pack(each.rdtype, each.rdclass, each.ttl, len(data))
                records.append(owner + fields + data)
    return Records(NO_ERROR, tuple(records))
