"""What v1/make.py printed. After the first release, none of it may change."""

IDS = {
    "amd64": "sha256:7513c609846c2a7f05e5bc49a074f16f8ddec9c458f94cb8443e13e553e5303e",
    "arm64": "sha256:a08d3a1036e145cfe61f8c6f67d0cc473a4bfef40e8fb30a6d99ca3d3a87742c",
    "gift": "sha256:5aade999bc07b88ca820e10096b9be2b710dd8b8b0cfad3c21885f46ec91dff0",
    "first": "sha256:b606674b918b518f2af209bdec043e38a0fe23468d9a9d2f5b2390dd9912a7fe",
    "second": "sha256:3cae39da5b127a57cc4f10e174646c5198f3faf9ce46b76579b2d1332788bca3",
}

SHA256 = {
    "checkpoint.smolcheckpoint": "eb6f0048b1ce311b9a829714456f8455c8c63b0ae36fb65a605591c0a22d597d",
    "encrypted.smolmachine": "79f1cfe7a3e58b2c1212f5ffaa1e734670fafbebf7154b199fe385a744355ddd",
    "library.tar.xz": "b89e543f55d3ade78c46cdad0519bbe991f9dba5ff0db582de147f9ad93b50ed",
    "plain.smolmachine": "9d55c0384f06bf90eea1ff1e6a1734ec420b5d298af31c2050a38cded3e29f50",
    "signed.smolmachine": "ac4570d13fcba414e4e833b972954996353ebeeee8cd596beed27ca6bc804354",
    "test-only-age.key": "b361cb250d2485b268ee15961e81862e736cb1baa1e1fa6175a8a0c679e320b6",
    "test-only-age.pub": "7d63a90e3b71eac1a537000dd2e18464b3ac3909f95f88de41433df7e220a57e",
    "test-only-signer.key": "f8867ad88d03a840f06432d598aec63fd5748051ee5341897de4462ab63a74f1",
    "test-only-signer.pub": "b8b30b4393523d7b72e6fef7cb2dc587a27e63ebf5cfe21ad237d3383fd0c1a3",
}
