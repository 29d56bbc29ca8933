"""What v1/make.py printed. After the first release, none of it may change."""

IDS = {
    "amd64": "sha256:7513c609846c2a7f05e5bc49a074f16f8ddec9c458f94cb8443e13e553e5303e",
    "arm64": "sha256:a08d3a1036e145cfe61f8c6f67d0cc473a4bfef40e8fb30a6d99ca3d3a87742c",
    "gift": "sha256:5aade999bc07b88ca820e10096b9be2b710dd8b8b0cfad3c21885f46ec91dff0",
    "first": "sha256:fb1212292a78393b89b8374a829ef0c6c81ddc6302d4eac584bb95c9920ca7aa",
    "second": "sha256:5825c14d9578e2c4ce6d47109cabd8457594835b5933e02b04df422ccc8b8233",
}

SHA256 = {
    "checkpoint.smolcheckpoint": "1c4687db9e43fbdb800bad161c6d7379985645736717b8304d91213ee72bab43",
    "encrypted.smolmachine": "9dacef2393659a2360c2e43f10b1baadbadfe2c916f86ad99c33dc969d42ac67",
    "library.tar.xz": "326e7a6ee64e68bf2562384842b7412b5e6719378ec23bfbe82a0c31ead7eb46",
    "plain.smolmachine": "c227fc1b4a740d074cfc582510750e47c20047256d1edd998bcb573f20e7f96c",
    "signed.smolmachine": "b8d8662fc440d5cc7264c9a25978d08c4c29f62db369d133497e264141d368ef",
    "test-only-age.key": "181cb53a974feaef41ae9ccb79f778243b8997b8609f53a34c8f471c7cf655e0",
    "test-only-age.pub": "66131a69a74a73e588ba81ab6372a5248f6fa7598a9f70831034a2da5ff15a56",
    "test-only-signer.key": "d3ec6fc1c3ce4603e9089475f9ee3da7ac8451b4dc0a082c72ddd8596e37faed",
    "test-only-signer.pub": "435db98d4413ca762182df629aeca9eea8326952a47830b626eba9d4c2229138",
}
