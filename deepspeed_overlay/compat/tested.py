"""The supported releases, with the digests that ``source_check`` expects. Written by release_digests.py."""

DIGESTS = {
    "0.18.7": {
        "reduce_ring": """
            e5b1f3 e3b0c4 26f736 e84ae7 bc2eaf b2ef6f 18b722 388356 e3b0c4 9225b8 8903bc 1f0cd6 5a92be b50498 298c0e
            8a71cd 118418 89d586 ac11de f7f05f
        """,
        "event_release": """
            92270a 61df68 5c5d89 a7602c fd248f 0d5caf 28d72f b6114d 938d3b 4f25be 078a46 22385c 277b47 c8d61f 4fb45f
            08ad3a 99164d 60d904 965dd8 e3b0c4 113f34 0c6c26 d79a87 d83cbc b1b17c c7271e d3dbbb c1287d
        """,
        "free_on_delete": """
            b9eaa1 88d113 26baf0 991222 0d5caf 58c5b8 22385c 1553b8
        """,
    },
    "0.19.6": {
        "reduce_ring": """
            e5b1f3 e3b0c4 26f736 f3232c af13b0 b2ef6f 8af5fd 2ee5db 5037c9 9225b8 076de3 f7954e 5a92be 69cfef 298c0e
            94edc9 e0225b 89d586 c6766d f7f05f
        """,
        "event_release": """
            2f60ec fb696e c21f66 a7602c 814cc8 0d5caf 28d72f 0f6d28 27d474 694f2b 2cc447 afa5ca 27e147 cef31b 7170c6
            be6c2e 99164d 624cd9 965dd8 0daf05 cb631c 0c6c26 1e0e04 154459 b1b17c c7271e 2417f1 358b24
        """,
        "free_on_delete": """
            b9eaa1 7be754 26baf0 fc7291 0d5caf b5a5e5 afa5ca 1553b8
        """,
    },
    "0.19.9": {
        "reduce_ring": """
            e5b1f3 532fee d58dd8 080886 561b38 6dd3b3 fa76f4 fbaae8 ee9395 c0365c 2253b6 27f121 2f8563 69cfef 298c0e
            16b2af 3e2ed7 8e6d17 4f69eb f7f05f
        """,
        "event_release": """
            2f60ec 15353f c21f66 a7602c 814cc8 0d5caf 28d72f 0f6d28 2941ef 694f2b f079c0 afa5ca 27e147 cef31b 7170c6
            be6c2e 99164d 938881 965dd8 0daf05 cb631c ea2dcf 90813a 154459 b1b17c c7271e 2417f1 358b24
        """,
        "free_on_delete": """
            b9eaa1 c484db 26baf0 295177 0d5caf de6edb afa5ca 1553b8
        """,
    },
    "0.20.2": {
        "reduce_ring": """
            e5b1f3 532fee d58dd8 080886 9f4c14 6dd3b3 0ec406 277904 ee9395 c0365c a4107e ce7173 2f8563 69cfef 298c0e
            30c286 50dda8 b4b7c6 ad26ef f7f05f
        """,
        "event_release": """
            3fb3c5 2feba5 a798eb a7602c 814cc8 0d5caf 1b5012 ea7322 3cb54d 662086 f079c0 afa5ca 27e147 cef31b 7170c6
            be6c2e 95fc20 938881 965dd8 0daf05 d4b56a ea2dcf b83456 154459 b1b17c c7271e ef2a1d 358b24
        """,
        "free_on_delete": """
            bd42df 463362 26baf0 bde60f 0d5caf fd01bd afa5ca 7238a1
        """,
    },
    "0.20.3": {
        "reduce_ring": """
            e5b1f3 532fee d58dd8 080886 9f4c14 6dd3b3 0ec406 277904 ee9395 c0365c a4107e ce7173 2f8563 69cfef 298c0e
            30c286 50dda8 b4b7c6 ad26ef f7f05f
        """,
        "event_release": """
            3fb3c5 2feba5 a798eb a7602c 814cc8 0d5caf 1b5012 ea7322 3cb54d 662086 f079c0 afa5ca 27e147 cef31b 7170c6
            be6c2e 95fc20 938881 965dd8 0daf05 d4b56a ea2dcf edc47d 35608c b1b17c c7271e ef2a1d 358b24
        """,
        "free_on_delete": """
            bd42df 463362 26baf0 bde60f 0d5caf fd01bd afa5ca 7238a1
        """,
    },
}
